"""weight_norm is put on by a local function, so .weight stays on the CPU until the next call."""
import torch
import torch.nn as nn

torch.manual_seed(0)
device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


class Vocoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.pre = nn.Conv1d(2, 2, 1)
        self.apply_weight_norm()

    def apply_weight_norm(self):
        def _apply_weight_norm(m):
            if isinstance(m, nn.Conv1d):
                torch.nn.utils.weight_norm(m)

        self.apply(_apply_weight_norm)

    def forward(self, mel):
        return self.pre(mel.to(device))


assert Vocoder().to(device)(torch.ones(2, 2, 3)).shape == (2, 2, 3)
