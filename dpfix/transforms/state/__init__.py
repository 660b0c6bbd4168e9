"""DPF3xx: tensors that a module keeps, and state that forward writes."""
