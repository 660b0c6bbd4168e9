"""The caller looks into the state that it hands back."""
import torch
from torch import nn


class Policy(nn.Module):
    def __init__(self):
        super().__init__()
        self.core = nn.LSTM(3, 4, batch_first=True)

    def forward(self, frames, memory):
        h, c = memory
        out, (h, c) = self.core(frames, (h, c))
        return out, (h, c)


net = Policy().cuda()
model = nn.DataParallel(net)
frames = torch.randn(6, 2, 3).cuda()
h, c = torch.randn(1, 6, 4).cuda(), torch.randn(1, 6, 4).cuda()
expected = net(frames, (h, c))[0]
out, memory = model(frames, (h, c))
assert torch.allclose(out, expected, atol=1e-4)
assert torch.allclose(memory[0][0], out[:, -1])
