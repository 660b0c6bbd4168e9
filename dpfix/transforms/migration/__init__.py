"""The patch of `--to ddp`, and the helper module that it adds."""
