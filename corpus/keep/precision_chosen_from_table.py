"""The cast is picked from a table, and the float table must keep its precision."""
import torch
import torch.nn as nn

torch.manual_seed(0)
device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


def cast(model, precision):
    return {"fp32": model.float, "bf16": model.bfloat16}[precision]()


class Rotary(nn.Module):
    def __init__(self):
        super().__init__()
        self.proj = nn.Linear(4, 4)
        self.inv_freq = (1.0 / 10000 ** (torch.arange(4) / 7)).to(device)

    def forward(self, x):
        return self.proj(x).float() * (1000 * self.inv_freq).cos()


net = cast(Rotary().to(device), "bf16")
print(net(torch.ones(2, 4, device=device).bfloat16()).tolist())
assert net.inv_freq.dtype == torch.float32
