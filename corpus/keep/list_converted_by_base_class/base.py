import torch.nn as nn


class Base(nn.Module):
    def finalize(self):
        self.layers = nn.ModuleList(self.layers)

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x
