"""A decoder keeps a detached view of the embedding matrix."""
import torch
import torch.nn as nn


class Matcher(nn.Module):
    def __init__(self):
        super().__init__()
        self.labels = nn.Embedding(6, 4).cuda()
        self.proj = nn.Linear(5, 4)
        self.label_matrix = self.labels.weight.data.t()

    def forward(self, x):
        return self.proj(x).mm(self.label_matrix)


net = Matcher().cuda()
x = torch.randn(8, 5).cuda()
assert torch.allclose(nn.DataParallel(net)(x), net(x), atol=1e-5)
