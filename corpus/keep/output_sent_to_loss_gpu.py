"""The logits are sent to the second GPU on purpose, where the labels and the loss live."""
import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)
device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


class Net(nn.Module):
    def __init__(self , out_device):
        super().__init__()
        self.out_device = out_device
        self.fc = nn.Linear(4, 3)

    def forward(self, x):
        return self.fc(x).to(self.out_device)


loss_device = torch.device("cuda:1")
net = Net(loss_device).to(device)
labels = torch.tensor([0, 1], device=loss_device)
assert F.cross_entropy(net(torch.ones(2, 4, device=device)), labels).item() > 0
