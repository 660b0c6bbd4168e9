"""What a migration to torchrun needs to know of a program: its models, effects and GPUs."""
