"""The model is moved to cuda:0 but device_ids start with GPU 1."""
import argparse

import torch
import torch.nn as nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(5, 2)

    def forward(self, x):
        return self.fc(x)


parser = argparse.ArgumentParser()
parser.add_argument("--gpus", type=int, nargs="+", default=[1, 0])
args = parser.parse_args([])
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
model = nn.DataParallel(Net(), device_ids=args.gpus)
model.to(device)
assert model(torch.randn(8, 5).to(device)).shape == (8, 2)
