"""One adjacency matrix for the whole batch is cut in half."""
import torch
import torch.nn as nn


class Gcn(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(3, 2)

    def forward(self, x, adj):
        return torch.matmul(adj, self.fc(x))


nodes, batch = 6, 8
adj = torch.eye(nodes).cuda()
model = nn.DataParallel(Gcn().cuda())
out = model(torch.randn(batch, nodes, 3).cuda(), adj)
assert out.shape == (batch, nodes, 2)
