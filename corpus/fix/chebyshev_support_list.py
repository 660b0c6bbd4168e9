"""A traffic graph convolution keeps a list of adjacency tensors on GPU 0."""
import numpy as np
import torch
import torch.nn as nn


class GraphConv(nn.Module):
    def __init__(self, supports):
        super().__init__()
        self.supports = supports
        self.mix = nn.Linear(3 * len(supports), 2)

    def forward(self, x):
        parts = []
        for adj in self.supports:
            parts.append(torch.einsum("vw,bwc->bvc", adj, x))
        return self.mix(torch.cat(parts, -1))


device = torch.device("cuda:0")
matrices = [np.eye(5, dtype="float32"), np.ones((5, 5), dtype="float32")]
supports = [torch.tensor(m).to(device) for m in matrices]
model = nn.DataParallel(GraphConv(supports)).to(device)
assert model(torch.randn(8, 5, 3).to(device)).shape == (8, 5, 2)
