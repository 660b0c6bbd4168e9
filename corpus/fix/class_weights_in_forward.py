"""A loss built in forward gets class weights from a CPU tensor."""
import torch
import torch.nn as nn


class Tagger(nn.Module):
    def __init__(self, weights):
        super().__init__()
        self.weights = weights
        self.fc = nn.Linear(4, 3)

    def forward(self, x, labels):
        loss_fct = nn.CrossEntropyLoss(weight=torch.tensor(self.weights), reduction="none")
        return loss_fct(self.fc(x), labels)


model = nn.DataParallel(Tagger([1.0, 2.0, 0.5]).cuda())
loss = model(torch.randn(8, 4).cuda(), torch.randint(3, (8,)).cuda())
loss.mean().backward()
assert loss.shape == (8,)
