"""Many repositories in one run: a patch for each, a summary and a report."""
