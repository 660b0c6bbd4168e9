"""ModuleDict has no get()."""
import torch
import torch.nn as nn

torch.manual_seed(0)
device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.adapters = {"en": nn.Linear(4, 4).to(device), "de": nn.Linear(4, 4).to(device)}

    def forward(self, x, lang):
        table = self.adapters
        return table.get(lang, table["en"])(x)


assert Net()(torch.ones(2, 4, device=device), "fr").shape == (2, 4)
