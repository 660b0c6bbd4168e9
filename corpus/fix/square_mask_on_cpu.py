"""torch's own causal mask helper returns a CPU tensor."""
import torch
import torch.nn as nn


class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(12, 4)
        self.core = nn.Transformer(4, 2, 1, 1, 8, batch_first=True)

    def forward(self, src, tgt):
        mask = self.core.generate_square_subsequent_mask(tgt.size(1))
        padding = torch.zeros_like(tgt, dtype=torch.float)
        return self.core(self.embed(src), self.embed(tgt), tgt_mask=mask, tgt_key_padding_mask=padding)


model = nn.DataParallel(LanguageModel().cuda())
ids = torch.randint(12, (4, 5)).cuda()
assert model(ids, ids).shape == (4, 5, 4)
