"""A helper turns every tensor attribute into a buffer, so they already follow the replica."""
import torch
import torch.nn as nn

torch.manual_seed(0)
device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


def register_tensors(module):
    for name, value in list(vars(module).items()):
        if torch.is_tensor(value):
            delattr(module, name)
            module.register_buffer(name, value)


class Diffusion(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)
        self.betas = torch.linspace(0.1, 0.4, 4)
        register_tensors(self)

    def forward(self, x):
        return self.fc(x) * self.betas


model = nn.DataParallel(Diffusion().to(device))
assert model(torch.ones(4, 4)).shape == (4, 4)
model.module.load_state_dict({"betas": torch.ones(4), "fc.weight": torch.eye(4), "fc.bias": torch.ones(4)})
