"""forward returns CPU counts that the caller adds to its own CPU total."""
import torch
import torch.nn as nn

torch.manual_seed(0)
device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


class Router(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate = nn.Linear(4, 3)

    def forward(self, x):
        logits = self.gate(x)
        load = torch.zeros(3)
        for k in logits.argmax(1).tolist():
            load[k] += 1
        return {"logits": logits, "load": load}


net, total = Router().to(device), torch.zeros(3)
for _ in range(2):
    total += net(torch.ones(2, 4, device=device))["load"]
assert total.sum().item() == 4
