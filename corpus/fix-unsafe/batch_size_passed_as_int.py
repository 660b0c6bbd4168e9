"""The caller passes the whole batch's size as an int argument."""
import torch
import torch.nn as nn


class Generator(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(5, 2)

    def forward(self, condition, n):
        noise = torch.randn(n, 2, device=condition.device)
        return self.fc(torch.cat([condition, noise], 1))


model = nn.DataParallel(Generator().cuda())
condition = torch.randn(8, 3).cuda()
assert model(condition, condition.size(0)).shape == (8, 2)
