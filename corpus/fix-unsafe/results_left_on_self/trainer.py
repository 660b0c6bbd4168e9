from torch import nn


class Trainer:
    def __init__(self, model):
        self.model = nn.DataParallel(model)

    def loss(self, x):
        logits = self.model(x)
        weights = self.model.module.attention.weights
        assert len(weights) == len(x)
        return logits.sum() + self.model.module.penalty + weights[:, 0].sum()

    def predict(self, x):
        return self.model(x).argmax(1)
