"""type(torch.cuda.X) both casts and moves, and the alias doubles as a dtype."""
import torch
import torch.nn as nn

torch.manual_seed(0)
device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")

Tensor = torch.cuda.FloatTensor if torch.cuda.is_available() else torch.FloatTensor


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)

    def forward(self, x, n):
        mask = (x > 0).type(torch.cuda.FloatTensor)
        blank = Tensor(n).fill_(1)
        grid = torch.arange(4).type(Tensor)
        return self.fc(x * mask) + blank + grid / 3


model = nn.DataParallel(Net().to(device))
out = model(torch.ones(4, 4), 4)
assert out.shape == (4, 4)
print(out.tolist())
