"""The model is wrapped twice only to match an old checkpoint's keys, then peeled in a loop."""
import torch
import torch.nn as nn

torch.manual_seed(0)
device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


def restore(checkpoint, **parts):
    for name, part in parts.items():
        part.load_state_dict(checkpoint[name])


old = {"model": {"module." * 2 + "weight": torch.ones(1, 2)}}
model = nn.DataParallel(nn.Linear(2, 1, bias=False).to(device))
model = nn.DataParallel(model)
restore(old, model=model)
while isinstance(model, nn.DataParallel):
    model = model.module
assert model(torch.ones(4, 2, device=device)).sum().item() == 8
