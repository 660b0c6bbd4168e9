"""The builder wraps only in train mode and the evaluator only otherwise."""
import torch
import torch.nn as nn
import argparse

torch.manual_seed(0)
device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")

parser = argparse.ArgumentParser()
parser.add_argument("--mode", default="train")
args = parser.parse_args()

model = nn.Linear(4, 2).to(device)
if args.mode == "train":
    model = nn.DataParallel(model)
if args.mode in ("test", "export"):
    model = nn.DataParallel(model)
assert model(torch.ones(4, 4)).shape == (4, 2)
assert isinstance(model.module, nn.Linear)
