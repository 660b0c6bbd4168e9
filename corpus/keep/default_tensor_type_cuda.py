"""The default tensor type is CUDA, as in SSD, so factories follow the replica."""
import torch
import torch.nn as nn

torch.manual_seed(0)
device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")

torch.set_default_tensor_type("torch.cuda.FloatTensor")


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)

    def forward(self, x):
        return self.fc(x) + torch.ones(x.size(0), 4)


assert nn.DataParallel(Net())(torch.ones(4, 4)).shape == (4, 4)
