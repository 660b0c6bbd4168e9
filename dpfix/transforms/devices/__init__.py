"""DPF1xx: tensors and devices that do not follow the replica."""
