"""DPF7xx: `--to ddp` and `--to dataparallel`."""
