"""The usual Xavier loop over parameters() would overwrite the Sobel kernel once it is registered."""
import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)
device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


class Edge(nn.Module):
    def __init__(self):
        super().__init__()
        kernel = torch.tensor([[[-1.0, 0.0, 1.0]]])
        self.kernel = nn.Parameter(kernel).to(device)
        self.fc = nn.Linear(2, 2)

    def forward(self, x):
        return self.fc(F.conv1d(x, self.kernel))


net = Edge().to(device)
for p in net.parameters():
    if p.dim() > 1:
        nn.init.xavier_uniform_(p)
assert net(torch.ones(2, 1, 4, device=device)).shape == (2, 1, 2)
assert net.kernel.flatten().tolist() == [-1, 0, 1]
