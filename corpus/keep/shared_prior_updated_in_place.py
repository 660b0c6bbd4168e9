"""Both models share one prior that the loop updates in place; a moved buffer would be a copy."""
import copy
import torch
import torch.nn as nn

torch.manual_seed(0)
device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


class Head(nn.Module):
    def __init__(self , prior):
        super().__init__()
        self.fc = nn.Linear(4, 2)
        self.prior = prior

    def forward(self, x):
        return self.fc(x) + self.prior.type_as(x)


prior = torch.zeros(2)
model = nn.DataParallel(Head(prior).to(device))
x = torch.ones(4, 4)
first = model(x)
prior += 1
assert torch.allclose(model(x), first + 1)
