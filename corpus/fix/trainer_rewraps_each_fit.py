"""A trainer wraps self.model again each time predict follows fit."""
import torch
import torch.nn as nn
import torch.nn.functional as F


class Trainer:
    def __init__(self, model):
        self.model = model.cuda()

    def fit(self, x, y):
        if torch.cuda.device_count() > 1:
            self.model = nn.DataParallel(self.model)
        F.mse_loss(self.model(x), y).backward()

    def predict(self, x):
        if torch.cuda.device_count() > 1:
            self.model = nn.DataParallel(self.model)
        return self.model(x).detach()


trainer = Trainer(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1)))
x = torch.randn(8, 4).cuda()
trainer.fit(x, x[:, :1])
assert trainer.predict(x).shape == (8, 1)
assert not isinstance(trainer.model.module, nn.DataParallel)
