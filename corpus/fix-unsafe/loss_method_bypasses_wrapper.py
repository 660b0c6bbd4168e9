"""A trainer calls `.module.loss` by hand, so the other GPUs stay idle."""
import torch
import torch.nn.functional as F
from torch import nn


class Vae(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Linear(4, 2)
        self.decoder = nn.Linear(2, 4)

    def forward(self, x):
        # The code is not sampled.
        return self.decoder(self.encoder(x))

    def loss(self, batch, target, beta=1.0):
        assert len(batch) < 8
        error = F.mse_loss(self.forward(batch), target)
        spread = self.encoder(batch).pow(2).mean()
        return error + beta * spread


class Trainer:
    def __init__(self):
        self.model = nn.DataParallel(Vae()).cuda()
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.1)

    def step(self, x):
        loss = self.model.module.loss(x, x.flip(1))
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        return loss.item()

    @torch.no_grad()
    def reconstruct(self, x):
        return self.model(x)


trainer = Trainer()
trainer.step(torch.randn(8, 4).cuda())
assert trainer.reconstruct(torch.randn(8, 4).cuda()).shape == (8, 4)
