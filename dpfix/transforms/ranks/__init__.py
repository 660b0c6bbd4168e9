"""DPF6xx: faults in programs that use DistributedDataParallel."""
