"""Forward moves each entry of a batch dict to self.device."""
import torch
import torch.nn as nn


class Classifier(nn.Module):
    def __init__(self, device):
        super().__init__()
        self.device = device
        self.embed = nn.Embedding(15, 4)
        self.head = nn.Linear(4, 2)

    def forward(self, batch):
        batch = {k: v.to(self.device, non_blocking=True) for k, v in batch.items()}
        h = self.embed(batch["ids"]) * batch["mask"].unsqueeze(-1)
        return self.head(h.mean(1))


model = nn.DataParallel(Classifier(torch.device("cuda", 0))).cuda()
assert model({"ids": torch.randint(15, (8, 5)), "mask": torch.ones(8, 5)}).shape == (8, 2)
