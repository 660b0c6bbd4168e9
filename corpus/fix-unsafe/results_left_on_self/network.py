from torch import nn


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.score = nn.Linear(4, 4)
        self.weights = None

    def forward(self, x):
        self.weights = self.score(x).softmax(-1)
        return self.weights * x


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = Attention()
        self.head = nn.Linear(4, 2)

    def forward(self, x):
        hidden = self.attention(x)
        self.penalty = 0.1 * hidden.pow(2).mean()
        return self.head(hidden)
