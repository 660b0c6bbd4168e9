"""Safe fix eye.to(x.device): under 'if x.is_cuda' the CPU smoke test cannot rely on the move."""
import torch
from torch import nn

class Align(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(3, 3)

    def forward(self, x):
        x = self.fc(x)
        eye = torch.ones(1, 3)
        if x.is_cuda:
            eye = eye.cuda()
        return x + eye

if __name__ == "__main__":
    Align()(torch.ones(4, 3))
