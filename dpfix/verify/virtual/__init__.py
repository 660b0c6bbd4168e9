"""Virtual GPUs: torch's own DataParallel and real numbers, with CUDA's rules for devices."""
