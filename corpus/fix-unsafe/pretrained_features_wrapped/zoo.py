"""Model zoo."""
import torch.nn as nn


class Vgg(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(nn.Conv2d(1, 2, 1), nn.ReLU())
        self.classifier = nn.Linear(8, 3)

    def forward(self, x):
        return self.classifier(self.features(x).flatten(1))


def vgg():
    model = Vgg()
    model.features = nn.DataParallel(model.features)
    return model
