"""An overridden to() moves a plain tensor by hand."""
import torch
import torch.nn as nn


class Fourier(nn.Module):
    def __init__(self):
        super().__init__()
        self.basis = torch.randn(2, 3) * 10
        self.fc = nn.Linear(6, 1)

    def to(self, *args, **kwargs):
        self.basis = self.basis.to(*args, **kwargs)
        return super().to(*args, **kwargs)

    def forward(self, xy):
        phase = xy @ self.basis
        return self.fc(torch.cat([phase.sin(), phase.cos()], -1))


net = Fourier().to("cuda")
xy = torch.rand(8, 2).cuda()
assert torch.allclose(nn.DataParallel(net)(xy), net(xy), atol=1e-4)
