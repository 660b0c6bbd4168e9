"""What is packed is computed in place, in a layout that a flag chooses."""
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence


class Encoder(nn.Module):
    def __init__(self, batch_first):
        super().__init__()
        self.batch_first = batch_first
        self.embed = nn.Embedding(9, 3)
        self.gru = nn.GRU(3, 4, batch_first=batch_first)

    def forward(self, ids, lengths):
        out, _ = self.gru(pack_padded_sequence(self.embed(ids), lengths.cpu(), self.batch_first))
        return pad_packed_sequence(out, self.batch_first)[0]


model = nn.DataParallel(Encoder(True).cuda())
assert model(torch.randint(9, (4, 5)).cuda(), torch.tensor([5, 4, 3, 2])).shape == (4, 5, 4)
