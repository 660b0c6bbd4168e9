"""One class serves a GPU learner and a CPU actor that shares its weights by state_dict."""
import torch
import torch.nn as nn

torch.manual_seed(0)
device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


class Net(nn.Module):
    def __init__(self , device):
        super().__init__()
        self.device = device
        self.fc = nn.Linear(4, 2)
        self.scale = torch.tensor([1.0, 2.0], device=device)

    def forward(self, x):
        return self.fc(x.to(self.device)) * self.scale


learner, actor = Net(device).to(device), Net("cpu")
actor.load_state_dict(learner.state_dict())
x = torch.ones(2, 4)
assert torch.allclose(learner(x).cpu(), actor(x))
assert actor.scale.numpy().sum() == 3
