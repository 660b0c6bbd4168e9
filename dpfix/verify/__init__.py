"""`dpfix run` and `dpfix verify`: executing code on several GPUs, real or virtual.

`child`, `virtual` and `scratch` run in the user's Python. They import torch, the standard library,
`protocol`, `records` and `usage`, and nothing else. No other module imports torch.
"""
