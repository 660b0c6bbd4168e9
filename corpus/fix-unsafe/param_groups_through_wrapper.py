"""Fine-tuning code reads the classifier through the wrapper to build parameter groups."""
import torch
import torch.nn as nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Linear(5, 4)
        self.fc = nn.Linear(4, 2)

    def forward(self, x):
        return self.fc(self.features(x))


def make_optimizer(model):
    groups = [{"params": getattr(model, part).parameters(), "lr": lr} for part, lr in (("features", 0.01), ("fc", 0.1))]
    return torch.optim.SGD(groups)


model = nn.DataParallel(Net()).cuda()
assert model.fc.in_features == 4
optimizer = make_optimizer(model)
model(torch.randn(8, 5).cuda()).sum().backward()
optimizer.step()
assert len(optimizer.param_groups) == 2
