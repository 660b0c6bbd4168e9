"""NumPy adjacency as an attribute, a CPU identity and per-part layers in a tuple."""
import numpy as np
import torch
import torch.nn as nn


def graph(n):
    a = np.eye(n, k=1) + np.eye(n, k=-1)
    return a / a.sum(1, keepdims=True)


class Gcn(nn.Module):
    def __init__(self, joints):
        super().__init__()
        self.adj = torch.from_numpy(graph(joints)).float()
        self.parts = (nn.Linear(3, 4), nn.Linear(3, 4))

    def forward(self, pose):
        own, near = self.parts
        a = self.adj + torch.eye(pose.size(1))
        return own(pose) + near(torch.einsum("vw,nwc->nvc", a, pose))


model = nn.DataParallel(Gcn(5)).cuda()
assert model(torch.randn(8, 5, 3).cuda()).shape == (8, 5, 4)
assert len(model.state_dict()) == 4
