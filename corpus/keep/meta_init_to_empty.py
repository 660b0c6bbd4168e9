"""to_empty() wipes every buffer, and a non-persistent one is not restored by the checkpoint."""
import torch
import torch.nn as nn

torch.manual_seed(0)
device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)
        self.ramp = torch.arange(1.0, 5.0, device=device)

    def forward(self, x):
        return self.fc(x) * self.ramp


trained = Net().to(device)
fresh = Net().to_empty(device=device)
fresh.load_state_dict(trained.state_dict())
x = torch.ones(2, 4, device=device)
assert torch.equal(fresh(x), trained(x))
