"""A wrapped Sequential is indexed to freeze its first layer."""
import torch
import torch.nn as nn
import torch.nn.functional as F

model = nn.Sequential(nn.Linear(5, 4), nn.ReLU(), nn.Linear(4, 2)).cuda()
if torch.cuda.device_count() > 1:
    model = nn.DataParallel(model)

for p in model[0].parameters():
    p.requires_grad = False

x, y = torch.randn(8, 5).cuda(), torch.randint(2, (8,)).cuda()
F.cross_entropy(model(x), y).backward()
assert sum(p.grad is not None for p in model.parameters()) == 2
