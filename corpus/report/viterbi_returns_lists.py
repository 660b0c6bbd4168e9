"""Decoded tag paths are returned as Python lists."""
import torch
import torch.nn as nn


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.emit = nn.Linear(3, 4)

    def decode(self, scores):
        paths = []
        for row in scores:
            paths.append(row.argmax(-1).tolist())
        return paths

    def forward(self, x):
        scores = self.emit(x)
        return scores, self.decode(scores)


model = nn.DataParallel(Tagger().cuda())
scores, paths = model(torch.randn(4, 5, 3).cuda())
assert len(paths) == 4
