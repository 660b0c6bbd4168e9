"""data_parallel takes the CPU noise and returns a GPU result, as in the DCGAN example."""
import torch
import torch.nn as nn

torch.manual_seed(0)
device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


class Gen(nn.Module):
    def __init__(self , ngpu):
        super().__init__()
        self.ngpu = ngpu
        self.main = nn.Sequential(nn.Linear(4, 4), nn.Tanh())

    def forward(self, z):
        out = nn.parallel.data_parallel(self.main, z, range(self.ngpu))
        return out + 0.1 * torch.randn(z.size(0), 4).cuda()


assert Gen(2).cuda()(torch.randn(4, 4)).shape == (4, 4)
