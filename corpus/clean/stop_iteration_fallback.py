"""The empty parameters() of a replica is already handled, as in Hugging Face models."""
import torch
import torch.nn as nn

torch.manual_seed(0)
device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)

    def forward(self, x):
        first = next(self.parameters(), None)
        dtype = x.dtype if first is None else first.dtype
        try:
            where = next(self.parameters()).device
        except StopIteration:
            where = x.device
        return self.fc(x) + torch.ones(4, dtype=dtype, device=where)


assert nn.DataParallel(Net().to(device))(torch.ones(4, 4)).shape == (4, 4)
