"""`dpfix run` and `dpfix verify`: executing code on several GPUs, real or virtual.

`child` and `virtual` run in the user's Python. They import torch, the standard library and
`protocol`, and nothing else. The other modules run in dpfix's process and never import torch.
"""
