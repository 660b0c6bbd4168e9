"""The helper used in forward is also what uploads CPU batches in the loop."""
import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)
device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


def one_hot(labels, n):
    eye = torch.eye(n).to(device)
    return eye[labels.long()]


class Gen(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(3, 3)

    def forward(self, labels):
        return self.fc(one_hot(labels, 3))


gen = Gen().to(device)
labels = torch.tensor([0, 2])
loss = F.mse_loss(gen(labels.to(device)), one_hot(labels, 3))
assert loss.item() > 0
