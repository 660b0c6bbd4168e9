"""A hook object keeps only the last replica's feature map."""
import torch
import torch.nn as nn

from cam import Recorder

net = nn.Sequential(nn.Conv2d(1, 2, 1), nn.Flatten(), nn.Linear(8, 3)).cuda()
recorder = Recorder(net[0])
model = nn.DataParallel(net)
model(torch.randn(8, 1, 2, 2).cuda())
assert recorder.features.shape[0] == 8
