"""The loop writes the bank through an alias taken before the model is moved to its GPU."""
import io
import torch
import torch.nn as nn

torch.manual_seed(0)
device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


class Contrast(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)
        self.bank = torch.zeros(3, 4).cuda()

    def forward(self, x):
        return self.fc(x) @ self.bank.t()


net = Contrast().cuda()
bank = net.bank
torch.save(net.cpu().state_dict(), io.BytesIO())
net.cuda()
bank.fill_(1.0)
assert net(torch.ones(2, 4).cuda()).abs().sum().item() > 0
