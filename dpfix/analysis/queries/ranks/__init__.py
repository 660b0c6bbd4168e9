"""Questions about programs that use DistributedDataParallel, where each process is a rank."""
