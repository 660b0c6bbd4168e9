"""The prefix is removed in place by torch's own helper before loading."""
import torch
import torch.nn as nn
from torch.nn.modules.utils import consume_prefix_in_state_dict_if_present

torch.manual_seed(0)
device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 2)

    def forward(self, x):
        return self.fc(x)


model = nn.DataParallel(Net().to(device))
torch.save(model.state_dict(), "w.pt")
state = torch.load("w.pt")
consume_prefix_in_state_dict_if_present(state, "module.")
plain = Net().to(device)
plain.load_state_dict(state)
assert torch.equal(plain.fc.weight, model.module.fc.weight)
