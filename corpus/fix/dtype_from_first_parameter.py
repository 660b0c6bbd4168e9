"""An attention mask is cast with the dtype of the first parameter."""
import torch
import torch.nn as nn


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(20, 4)
        self.score = nn.Linear(4, 1)

    def forward(self, ids, attention_mask=None):
        if attention_mask is None:
            attention_mask = torch.ones_like(ids)
        bias = attention_mask[:, :, None].to(dtype=next(self.parameters()).dtype)
        h = self.words(ids)
        return ((self.score(h) + (1.0 - bias) * -1e4).softmax(1) * h).sum(1)


model = nn.DataParallel(Encoder().cuda())
assert model(torch.randint(20, (8, 5)).cuda()).shape == (8, 4)
