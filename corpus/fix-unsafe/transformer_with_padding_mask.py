"""The padding mask has its batch first, and the tokens do not."""
import torch
from torch import nn


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(9, 8)
        self.encoder = nn.TransformerEncoderLayer(8, 2, 8, dropout=0.0)

    def forward(self, tokens, padding):
        return self.encoder(self.embed(tokens), src_key_padding_mask=padding).mean(0)


net, rows = Reader().cuda(), torch.randint(1, 9, (4, 6)).cuda()
model = nn.DataParallel(net)
assert torch.allclose(model(rows.t(), rows == 0), net(rows.t(), rows == 0), atol=1e-4)
