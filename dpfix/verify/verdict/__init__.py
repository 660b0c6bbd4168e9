"""Decides, from several runs, whether patched code trains on N GPUs as the original on one."""
