"""A whole training program: its batches, its losses, and what it does besides."""
