"""The classifier is replaced after the model was moved."""
import torch
import torch.nn as nn


class Backbone(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Linear(5, 4)
        self.fc = nn.Linear(4, 10)

    def forward(self, x):
        return self.fc(self.body(x))


model = Backbone().cuda()
model.fc = nn.Linear(model.fc.in_features, 3)
model = nn.DataParallel(model)
assert model(torch.randn(8, 5).cuda()).shape == (8, 3)
