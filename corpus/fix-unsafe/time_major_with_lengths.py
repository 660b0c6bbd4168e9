"""A time-major classifier also takes lengths, so `dim=1` cannot be used."""
import torch
from torch import nn


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(20, 4)
        self.rnn = nn.LSTM(4, 5, bidirectional=True)
        self.fc = nn.Linear(10, 3)

    def forward(self, text, sizes):
        """`text` is (steps, batch)."""
        # Look the words up.
        embedded = self.embedding(text)
        packed = nn.utils.rnn.pack_padded_sequence(embedded, sizes.cpu(), enforce_sorted=False)
        _, (hidden, _) = self.rnn(packed)
        return self.fc(torch.cat((hidden[-2, :, :], hidden[-1, :, :]), dim=1))


class Trainer:
    def __init__(self, net):
        self.net = net
        self.model = nn.DataParallel(net) if torch.cuda.device_count() > 1 else net

    def step(self, text, sizes):
        return self.model(text, sizes=sizes)

    def evaluate(self, text, sizes):
        return self.net(text, sizes)


trainer = Trainer(Classifier().cuda())
text, sizes = torch.randint(20, (6, 4)).cuda(), torch.tensor([6, 3, 5, 2])
assert torch.allclose(trainer.step(text, sizes), trainer.evaluate(text, sizes), atol=1e-4)
