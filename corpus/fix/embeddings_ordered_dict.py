"""Per-feature embeddings sit in an OrderedDict keyed by constructor data."""
import collections

import torch
import torch.nn as nn


class Tabular(nn.Module):
    def __init__(self, sizes):
        super().__init__()
        self.tables = collections.OrderedDict()
        for name, size in sizes.items():
            self.tables[name] = nn.Embedding(size, 3)
        self.fc = nn.Linear(3 * len(sizes), 1)

    def forward(self, batch):
        return self.fc(torch.cat([self.tables[k](batch[k]) for k in self.tables], 1))


net = Tabular({"user": 9, "city": 4}).cuda()
batch = {"user": torch.randint(9, (8,)).cuda(), "city": torch.randint(4, (8,)).cuda()}
assert nn.DataParallel(net)(batch).shape == (8, 1)
assert len(list(net.parameters())) == 4
