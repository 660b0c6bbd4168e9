"""The loss holds class weights, and only the model is moved."""

import torch
from torch import nn


class Focal(nn.Module):
    def __init__(self):
        super().__init__()
        self.ce = nn.CrossEntropyLoss(weight=torch.ones(4))

    def forward(self, x, y):
        return self.ce(x, y)


model = nn.DataParallel(nn.Linear(4, 4).cuda())
criterion = Focal()
criterion(model(torch.ones(6, 4).cuda()), torch.zeros(6).long().cuda()).backward()
