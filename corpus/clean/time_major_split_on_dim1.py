"""The wrapper splits on dim 1, which suits the time-major input and the hidden state."""
import torch
import torch.nn as nn

torch.manual_seed(0)
device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


class LM(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn = nn.LSTM(4, 3)

    def forward(self, x, state):
        self.rnn.flatten_parameters()
        return self.rnn(x, state)


options = dict(dim=1)
model = nn.DataParallel(LM().to(device), **options)
state = (torch.zeros(1, 4, 3), torch.zeros(1, 4, 3))
out, state = model(torch.ones(5, 4, 4), state)
assert out.shape == (5, 4, 3) and state[0].shape == (1, 4, 3)
