"""The device comes from a nested settings dict."""
import torch
import torch.nn as nn

from net import Decoder
from settings import CONFIG

device = CONFIG["train"]["device"]
model = nn.DataParallel(Decoder(CONFIG)).to(device)
assert model(torch.randn(8, 5, 4).to(device)).shape == (8, 5, 4)
