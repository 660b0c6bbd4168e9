"""A helper with no tensor of its own sizes the state, and the script calls it too."""
import argparse

import torch
from torch import nn


class Tagger(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.batch_size = config.batch_size
        self.gru = nn.GRU(3, 4, batch_first=True)

    def init_hidden(self, device):
        return torch.zeros(1, self.batch_size, 4, device=device)

    def forward(self, x):
        out, _ = self.gru(x, self.init_hidden(x.device))
        return out


parser = argparse.ArgumentParser()
parser.add_argument("--batch-size", type=int, default=6)
args = parser.parse_args([])
net = Tagger(args).cuda()
assert net.init_hidden("cpu").shape == (1, 6, 4)
assert nn.DataParallel(net)(torch.randn(args.batch_size, 5, 3).cuda()).shape == (6, 5, 4)
