"""Lengths are counted from a mask and sorted on the GPU before packing."""
import torch
import torch.nn as nn


class Sentence(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(10, 3, padding_idx=0)
        self.gru = nn.GRU(3, 4, batch_first=True)

    def forward(self, ids):
        lengths, order = ids.ne(0).sum(1).sort(descending=True)
        packed = nn.utils.rnn.pack_padded_sequence(
            input=self.embed(ids[order]), lengths=lengths.data, batch_first=True
        )
        return self.gru(packed)[1][0][order.argsort()]


ids = torch.tensor([[1, 2, 0], [3, 4, 5], [6, 0, 0], [7, 8, 9]]).cuda()
assert nn.DataParallel(Sentence().cuda())(ids).shape == (4, 4)
