"""The model goes to the CPU to be saved and its layer is moved back alone, stranding a new buffer."""
import io
import torch
import torch.nn as nn

torch.manual_seed(0)
device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Linear(4, 4)
        self.mean = torch.ones(4).to(device)

    def forward(self, x):
        return self.body(x - self.mean)


net = Net().to(device)
torch.save(net.cpu().state_dict(), io.BytesIO())
net.body.to(device)
assert net(torch.ones(2, 4, device=device)).shape == (2, 4)
