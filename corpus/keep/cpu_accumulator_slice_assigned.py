"""Tiles are stitched in a CPU canvas to save memory, and the caller reads it with NumPy."""
import torch
import torch.nn as nn

torch.manual_seed(0)
device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


class Tiled(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)

    @torch.no_grad()
    def forward(self, x):
        canvas = torch.zeros(x.size(0), 4)
        for i in range(x.size(0)):
            canvas[i] = self.fc(x[i])
        return canvas


def evaluate(predict, data):
    outputs = list(map(predict, data))
    return torch.cat(outputs).numpy()


assert evaluate(Tiled().to(device), [torch.ones(2, 4, device=device)]).shape == (2, 4)
