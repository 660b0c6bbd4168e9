"""What `torch.cuda` and `torch.accelerator` do on virtual GPUs."""
