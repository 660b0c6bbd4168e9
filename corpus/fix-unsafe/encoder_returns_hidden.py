"""An encoder's final hidden state is gathered along the layer dim."""
import torch
import torch.nn as nn


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(3, 4, num_layers=2, batch_first=True)

    def forward(self, x):
        return self.gru(x)


encoder = nn.DataParallel(Encoder().cuda())
decoder = nn.GRU(3, 4, num_layers=2, batch_first=True).cuda()
x = torch.randn(8, 5, 3).cuda()
memory, hidden = encoder(x)
assert decoder(x, hidden)[0].shape == (8, 5, 4)
