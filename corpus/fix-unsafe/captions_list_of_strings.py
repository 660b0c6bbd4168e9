"""A list of strings goes whole to every replica."""
import torch
import torch.nn as nn


class Grounder(nn.Module):
    def __init__(self):
        super().__init__()
        self.text = nn.Embedding(128, 4)
        self.image = nn.Linear(6, 4)

    def forward(self, images, captions):
        ids = torch.tensor([[ord(c) for c in s[:3]] for s in captions], device=images.device)
        return (self.image(images) * self.text(ids).mean(1)).sum(1)


data = [(torch.randn(6), word) for word in ("cat", "dog", "owl", "bee")]
model = nn.DataParallel(Grounder().cuda())
for images, captions in torch.utils.data.DataLoader(data, batch_size=4):
    assert model(images.cuda(), captions).shape == (4,)
