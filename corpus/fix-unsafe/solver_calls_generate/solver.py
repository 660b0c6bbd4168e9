"""Training driver."""
import torch
import torch.nn as nn


class Solver:
    def __init__(self, model, multi_gpu):
        self.model = model.cuda()
        if multi_gpu:
            self.model = nn.DataParallel(self.model)

    def step(self, x):
        return self.model(x).mean()

    def preview(self, n):
        return self.model.sample(torch.randn(n, self.model.latent).cuda())
