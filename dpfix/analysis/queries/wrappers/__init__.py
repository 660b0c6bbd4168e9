"""Where models are wrapped, and what that does to their checkpoints."""
