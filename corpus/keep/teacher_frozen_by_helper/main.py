"""The teachers are frozen in another file; registering them lets train() wake their dropout."""
import torch
import torch.nn as nn
from utils import load_teacher

torch.manual_seed(0)
device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


class Student(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)
        self.teachers = [load_teacher(device) for _ in range(2)]

    def forward(self, x):
        return sum((self.fc(x) - t(x)).pow(2).mean() for t in self.teachers)


model = Student().to(device).train()
x = torch.randn(6, 4).to(device)
assert model(x).item() == model(x).item()
