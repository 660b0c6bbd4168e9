"""`torch.distributed` on virtual GPUs."""
