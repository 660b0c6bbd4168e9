"""DPF505: replicate + parallel_apply + gather is evidence of wrapping, as DataParallel is."""
import torch
from torch import nn

from torch.nn import parallel

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(3, 3)

    def forward(self, x):
        return self.fc(x), 1.0

def spread(model, *args):
    ids = list(range(torch.cuda.device_count()))
    copies = parallel.replicate(model, ids)
    return parallel.gather(parallel.parallel_apply(copies, parallel.scatter(args, ids)), ids[0])

spread(Net().cuda(), torch.ones(4, 3).cuda())
