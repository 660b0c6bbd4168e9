"""The outer wrapper has one device, so it just calls the inner one, whose keys are sliced later."""
import torch
import torch.nn as nn

torch.manual_seed(0)
device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")

model = nn.DataParallel(nn.Sequential(nn.Linear(4, 2)).to(device))
model = nn.DataParallel(model, device_ids=[0])
assert model(torch.ones(4, 4)).shape == (4, 2)
state = {k[14:]: v for k, v in model.state_dict().items()}
nn.Sequential(nn.Linear(4, 2)).load_state_dict(state)
