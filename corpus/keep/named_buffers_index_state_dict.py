"""A loader looks each named buffer up in the checkpoint, where a non-persistent one is absent."""
import torch
import torch.nn as nn

torch.manual_seed(0)
device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)
        self.window = torch.hann_window(4).to(device)

    def forward(self, x):
        return self.fc(x * self.window)


def load_weights(net, state):
    for name, tensor in list(net.named_parameters()) + list(net.named_buffers()):
        tensor.data.copy_(state[name])


a, b = Net().to(device), Net().to(device)
load_weights(b, a.state_dict())
x = torch.ones(2, 4, device=device)
assert torch.equal(a(x), b(x))
