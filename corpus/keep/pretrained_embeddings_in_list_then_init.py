"""Registering the pretrained tables lets the init loop overwrite them."""
import torch
import torch.nn as nn

torch.manual_seed(0)
device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


class Net(nn.Module):
    def __init__(self , vectors):
        super().__init__()
        self.tables = [nn.Embedding(3, 4).to(device) for _ in vectors]
        for table, v in zip(self.tables, vectors):
            table.weight.data.copy_(v)
        self.fc = nn.Linear(4, 2)

    def forward(self, ids):
        return self.fc(sum(table(ids) for table in self.tables))


net = Net([torch.ones(3, 4), torch.zeros(3, 4)]).to(device)
for name, p in net.named_parameters():
    nn.init.normal_(p, std=0.02)
assert net(torch.tensor([0, 1], device=device)).shape == (2, 2)
assert net.tables[0].weight.sum().item() == 12
