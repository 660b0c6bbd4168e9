"""The sampling head is kept in a list so that eval() leaves its dropout on."""
import torch
import torch.nn as nn

torch.manual_seed(0)
device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


class Bayes(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 32)
        self.always_on = [nn.Dropout(0.5)]  # hidden from eval() for MC sampling

    def forward(self, x):
        return self.always_on[0](self.fc(x))


model = nn.DataParallel(Bayes().to(device)).eval()
x = torch.ones(4, 4)
assert not torch.equal(model(x), model(x))
