"""The model."""
import torch.nn as nn


class Decoder(nn.Module):
    def __init__(self, cfg):
        super().__init__()
        self.cfg = cfg
        self.attn = nn.MultiheadAttention(cfg["model"]["width"], 2, batch_first=True)

    def forward(self, x):
        mask = nn.Transformer.generate_square_subsequent_mask(x.size(1))
        mask = mask.to(self.cfg["train"]["device"])
        return self.attn(x, x, x, attn_mask=mask)[0]
