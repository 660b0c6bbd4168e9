"""`dpfix run` and `dpfix verify`: executing code on several GPUs, real or virtual.

`child`, `virtual` and `isolation` run in the user's Python. They import only torch, the standard
library, `protocol` with what that imports, and `rank_faults`. No other module imports torch.
"""
