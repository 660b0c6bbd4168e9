"""DPF4xx: how a script wraps its model, and uses the wrapper."""
