"""The lengths are a NumPy array with tensor-like methods and no .cpu()."""
import numpy as np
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
        lengths = lengths.squeeze().clip(1, x.size(1))
        return self.rnn(pack_padded_sequence(x, lengths, batch_first=True))[1][-1]


def batches():
    yield torch.ones(2, 3, 4, device=device), np.array([[5], [2]])


enc = Enc().to(device)
for x, n in batches():
    assert enc(x, n).shape == (2, 3)
