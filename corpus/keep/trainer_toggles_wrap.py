"""The trainer unwraps its attribute in a method between two wraps."""
import torch
import torch.nn as nn

torch.manual_seed(0)
device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


class Trainer:
    def __init__(self, net):
        self.net = nn.DataParallel(net.to(device))

    def unwrap(self):
        self.net = self.net.module

    def prune(self):
        self.unwrap()
        self.net.weight.data[0] = 0
        self.net = nn.DataParallel(self.net)


trainer = Trainer(nn.Linear(4, 2))
for _ in range(2):
    trainer.prune()
assert trainer.net(torch.ones(4, 4)).shape == (4, 2)
assert isinstance(trainer.net.module, nn.Linear)
