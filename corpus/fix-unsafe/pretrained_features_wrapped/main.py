"""The zoo wraps the feature stack and the script wraps the whole model."""
import torch
import torch.nn as nn

from zoo import vgg

model = nn.DataParallel(vgg()).cuda()
out = model(torch.randn(8, 1, 2, 2).cuda())
out.sum().backward()
assert out.shape == (8, 3)
