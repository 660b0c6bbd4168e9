"""Lengths are a tensor in training and a Python list at inference, which has no .cpu()."""
import torch
import torch.nn as nn
from torch.nn.utils.rnn import pack_padded_sequence

torch.manual_seed(0)
device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


class Enc(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn = nn.GRU(4, 3, batch_first=True)

    def forward(self, x, lengths):
        return self.rnn(pack_padded_sequence(x, lengths, batch_first=True))[1][-1]


enc = Enc().to(device)
x = torch.ones(2, 3, 4, device=device)
batches = [{"x": x, "lengths": torch.tensor([3, 2])}, {"x": x, "lengths": [3, 2]}]
assert torch.equal(enc(**batches[0]), enc(**batches[1]))
