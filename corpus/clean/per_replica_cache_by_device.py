"""Each replica looks its own copy up by device, so nothing is shared wrongly."""
import torch
import torch.nn as nn

torch.manual_seed(0)
device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)
        base = torch.arange(4.0)
        self.tables = [base.cuda(i) for i in range(torch.cuda.device_count())]

    def forward(self, x):
        return self.fc(x) + self.tables[x.get_device()]


assert nn.DataParallel(Net().cuda())(torch.ones(4, 4)).shape == (4, 4)
