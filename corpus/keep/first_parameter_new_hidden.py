"""The first parameter's .new() makes a hidden state of its dtype, as in the language model example."""
import torch
import torch.nn as nn

torch.manual_seed(0)
device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


class LM(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn = nn.GRU(4, 3, batch_first=True).double()
        self.out = nn.Linear(3, 2)

    def forward(self, x):
        weight = next(self.parameters()).data
        h0 = weight.new(1, x.size(0), 3).zero_()
        return self.out(self.rnn(x.double(), h0)[0].float())


assert LM().to(device)(torch.ones(2, 3, 4, device=device)).shape == (2, 3, 2)
