"""The stored batch size is refreshed from the shard, and state is used only within one call."""
import torch
import torch.nn as nn

torch.manual_seed(0)
device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


class Net(nn.Module):
    def __init__(self , batch_size):
        super().__init__()
        self.batch_size = batch_size
        self.rnn = nn.GRU(4, 3, batch_first=True)

    def begin(self, x):
        self.batch_size = x.size(0)
        self.hidden = x.new_zeros(1, self.batch_size, 3)

    def forward(self, x):
        self.begin(x)
        out, self.hidden = self.rnn(x, self.hidden)
        return out.reshape(self.batch_size, -1)


assert nn.DataParallel(Net(4).to(device))(torch.ones(4, 2, 4)).shape == (4, 6)
