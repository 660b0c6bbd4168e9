"""The helper also runs in the constructor, before the layer that a fix would anchor on exists."""
import torch
import torch.nn as nn

torch.manual_seed(0)
device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden = self.init_hidden(1)
        self.rnn = nn.GRU(4, 3, batch_first=True)
        self.out = nn.Linear(3, 2)

    def init_hidden(self, n):
        return torch.zeros(1, n, 3).to(device)

    def forward(self, x):
        return self.out(self.rnn(x, self.init_hidden(x.size(0)))[0])


assert Tagger().to(device)(torch.ones(2, 3, 4, device=device)).shape == (2, 3, 2)
