"""Settings are restored with setattr, and a buffer refuses a Python number."""
import torch
import torch.nn as nn

torch.manual_seed(0)
device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


class Loss(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.tensor([1.0, 2.0]).to(device)

    def forward(self, x):
        return (x * self.weight).sum()

    def configure(self, **options):
        for key, value in options.items():
            setattr(self, key, value)


loss = Loss()
x = torch.ones(3, 2, device=device)
assert loss(x).item() == 9
loss.configure(weight=1.0)
assert loss(x).item() == 6
