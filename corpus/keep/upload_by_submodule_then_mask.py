"""The child uploads the batch itself, so the parent's argument is a CPU tensor."""
import torch
import torch.nn as nn

torch.manual_seed(0)
device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


class Embed(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(5, 4)

    def forward(self, ids):
        return self.table(ids.to(self.table.weight.device))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = Embed()
        self.rnn = nn.GRU(4, 3, batch_first=True)

    def forward(self, ids):
        h0 = torch.zeros(1, ids.size(0), 3).to(device)
        return self.rnn(self.embed(ids), h0)[0]


net = Net().to(device)
for ids in torch.randint(5, (4, 3)).split(2):
    assert net(ids).shape == (2, 3, 3)
