"""`nn.Module`, torch's layers, optimizers and checkpoints."""
