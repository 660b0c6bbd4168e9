"""The split dim is an attribute of the model, and it is the batch dim of the time-major input."""
import torch
import torch.nn as nn

torch.manual_seed(0)
device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


class LM(nn.Module):
    def __init__(self , batch_first):
        super().__init__()
        self.batch_dim = 0 if batch_first else 1
        self.rnn = nn.GRU(4, 3)

    def forward(self, x):
        return self.rnn(x)[0]


net = LM(batch_first=False).to(device)
model = nn.DataParallel(net, dim=net.batch_dim)
x = torch.randn(5, 4, 4, device=device)
assert torch.allclose(model(x), net(x), atol=1e-6)
