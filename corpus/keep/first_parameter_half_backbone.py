"""The first parameter is in the half-precision backbone passed in, not in the float head."""
import torch
import torch.nn as nn

torch.manual_seed(0)
device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


class Probe(nn.Module):
    def __init__(self , backbone):
        super().__init__()
        self.backbone = backbone
        self.head = nn.Linear(4, 2)

    @property
    def dtype(self):
        return next(self.parameters()).dtype

    def forward(self, x):
        return self.head(self.backbone(x.type(self.dtype)).float())


clip = nn.Linear(4, 4).half()
assert Probe(clip).to(device)(torch.ones(2, 4, device=device)).shape == (2, 2)
