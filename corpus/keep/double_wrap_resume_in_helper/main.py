"""A checkpoint from an earlier run is loaded into the outer wrapper through a table of parts."""
import torch
import torch.nn as nn
from ckpt import restore

torch.manual_seed(0)
device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")

model = nn.DataParallel(nn.Linear(2, 1, bias=False).to(device), device_ids=[0])
model = nn.DataParallel(model, device_ids=[0])
prefix = "module." * 2
restore({"model": {prefix + "weight": torch.ones(1, 2)}}, model=model)
assert model(torch.ones(4, 2)).sum().item() == 8
