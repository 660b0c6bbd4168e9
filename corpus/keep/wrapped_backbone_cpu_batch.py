"""The wrapped backbone scatters the CPU batch itself, so the labels must not follow the input."""
import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)
device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.backbone = nn.DataParallel(nn.Linear(4, 3))

    def forward(self, images, labels):
        logits = self.backbone(images)
        return F.cross_entropy(logits, labels.cuda())


model = Classifier().cuda()
for images, labels in [(torch.ones(4, 4), torch.tensor([0, 1, 2, 0]))]:
    assert model(images, labels).item() > 0
