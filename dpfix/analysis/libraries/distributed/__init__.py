"""DataParallel and DistributedDataParallel."""
