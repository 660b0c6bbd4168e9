"""This weightless module is the one that uploads the batch; x.device would be the CPU."""
import torch
import torch.nn as nn

torch.manual_seed(0)
device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


class Upload(nn.Module):
    def __init__(self):
        super().__init__()

    def forward(self, frames):
        scaled = frames.float() / 255
        return scaled.to(device)


net = nn.Sequential(Upload(), nn.Linear(4, 2)).to(device)
assert net(torch.zeros(2, 4, dtype=torch.uint8)).shape == (2, 2)
