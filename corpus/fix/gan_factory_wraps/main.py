"""A factory already wraps the generator and the script wraps it again."""
import torch
import torch.nn as nn

import networks

gpu_ids = [0, 1]
generator = networks.define_generator(gpu_ids)
generator = nn.DataParallel(generator, device_ids=gpu_ids)
fake = generator(torch.randn(8, 3).cuda())
fake.mean().backward()
assert fake.shape == (8, 2)
