"""DPF503: a helper pads to the longest sequence of this shard, and the result is returned."""
import torch
from torch import nn

def stack_padded(rows):
    longest = max(r.size(0) for r in rows)
    out = rows[0].new_zeros(len(rows), longest)
    for i, r in enumerate(rows):
        out[i, :r.size(0)] = r
    return out

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.emb = nn.Embedding(5, 3)

    def forward(self, tokens):
        return self.emb(stack_padded([t[t != 0] for t in tokens]))

nn.DataParallel(Net().cuda())(torch.tensor([[1, 2, 3], [1, 2, 0], [1, 0, 0], [2, 0, 0]]).cuda())
