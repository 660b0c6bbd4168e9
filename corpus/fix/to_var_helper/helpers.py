"""Legacy helpers."""
import torch
from torch.autograd import Variable

USE_CUDA = torch.cuda.is_available()
GPU = 0


def to_var(x):
    if USE_CUDA:
        x = x.cuda(GPU)
    return Variable(x)
