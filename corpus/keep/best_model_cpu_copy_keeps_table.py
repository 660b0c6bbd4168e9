"""The model is parked on the CPU while the loop goes on using its GPU class weights."""
import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)
device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 2)
        self.class_weight = torch.tensor([1.0, 3.0]).to(device)

    def forward(self, x, y):
        return F.cross_entropy(self.fc(x), y, weight=self.class_weight)


x, y = torch.ones(2, 4, device=device), torch.tensor([0, 1], device=device)
teacher = Net().to(device)
assert teacher(x, y).item() > 0
teacher.cpu()  # free GPU memory for the student
student = nn.Linear(4, 2).to(device)
assert F.cross_entropy(student(x), y, weight=teacher.class_weight).item() > 0
