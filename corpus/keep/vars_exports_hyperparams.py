"""The statistics are saved by reading __dict__, which does not hold buffers."""
import torch
import torch.nn as nn

torch.manual_seed(0)
device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


class Scaler(nn.Module):
    def __init__(self):
        super().__init__()
        self.mean = torch.full((4,), 2.0, device=device)
        self.std = torch.full((4,), 4.0, device=device)

    def forward(self, x):
        return (x - self.mean) / self.std


def tensor_state(obj):
    return {k: v for k, v in vars(obj).items() if torch.is_tensor(v)}


scaler = Scaler()
assert scaler(torch.ones(2, 4, device=device)).mean().item() == -0.25
assert sorted(tensor_state(scaler)) == ["mean", "std"]
