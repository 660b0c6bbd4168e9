"""A helper in another file peels the wrapper off between the two wraps."""
import torch
import torch.nn as nn
from par import bare

torch.manual_seed(0)
device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")

model = nn.DataParallel(nn.Linear(4, 2).to(device))
assert model(torch.ones(4, 4)).shape == (4, 2)
model = bare(model)
model.bias.data.zero_()
model = nn.DataParallel(model)
assert list(model.state_dict()) == ["module.weight", "module.bias"]
assert model(torch.ones(4, 4)).shape == (4, 2)
