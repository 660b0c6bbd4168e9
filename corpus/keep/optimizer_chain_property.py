"""The heads reach the optimizer through a helper; registering them puts them in two groups."""
import torch
import torch.nn as nn

torch.manual_seed(0)
device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk = nn.Linear(4, 4)
        self.heads = {t: nn.Linear(4, 2).to(device) for t in ("depth", "seg")}

    def forward(self, x, task):
        return self.heads[task](self.trunk(x))


def params_of(modules):
    for module in modules:
        yield from module.parameters()


net = Net().to(device)
opt = torch.optim.SGD(
    [{"params": net.parameters()}, {"params": params_of(net.heads.values()), "lr": 1.0}], lr=0.1
)
net(torch.ones(2, 4, device=device), "seg").sum().backward()
opt.step()
assert [len(g["params"]) for g in opt.param_groups] == [2, 4]
