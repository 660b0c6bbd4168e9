"""Runs the modules of jansel/pytorch-jit-paritybench before and after `dpfix --fix`."""
