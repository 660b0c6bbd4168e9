"""`dpfix run` and `dpfix verify`: executing code on several GPUs, real or virtual.

`child`, `virtual` and `isolation` run in the user's Python. They import only torch, the standard
library, and `protocol` and `rank_faults` with what those import. No other module imports torch.
"""
