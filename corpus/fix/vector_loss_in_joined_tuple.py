"""Forward returns (loss,) + a tuple that was itself joined to a slice."""
import torch
from torch import nn
class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 3)
    @classmethod
    def from_pretrained(cls, name):
        return cls()
    def more(self, x):
        return tuple(x.unbind(1))
    def forward(self, x, y):
        scores = self.fc(x)
        total = 0
        if y is not None:
            total += nn.CrossEntropyLoss()(scores, y)
        extra = self.more(x)
        result = (scores,) + extra[2:]
        result = (total,) + result
        return result
KINDS = {"small": ("config", Tagger)}
class Job:
    def __init__(self, kind):
        _, self.kind = KINDS[kind]
        self.net = nn.DataParallel(self.kind.from_pretrained(kind).cuda())
    def step(self, **batch):
        result = self.net(**batch)
        loss = result[0]
        loss.backward()
Job("small").step(x=torch.ones(8, 4).cuda(), y=torch.zeros(8).long().cuda())
