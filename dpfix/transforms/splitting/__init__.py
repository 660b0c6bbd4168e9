"""DPF5xx: inputs that are split wrongly, and outputs that are gathered wrongly."""
