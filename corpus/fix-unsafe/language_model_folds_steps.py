"""A time-major language model carries its state, and flattens its scores."""
import torch
from torch import nn


class LanguageModel(nn.Module):
    def __init__(self, words):
        super().__init__()
        self.words = words
        self.encoder = nn.Embedding(words, 4)
        self.rnn = nn.LSTM(4, 4, 2)
        self.decoder = nn.Linear(4, words)

    def forward(self, input, hidden):
        output, hidden = self.rnn(self.encoder(input), hidden)
        decoded = self.decoder(output).view(-1, self.words)
        return decoded.log_softmax(1), hidden


def run(model, data):
    hidden = (torch.zeros(2, 4, 4).cuda(), torch.zeros(2, 4, 4).cuda())
    for chunk in data.split(6):
        output, hidden = model(chunk, hidden)
    return output


net, data = LanguageModel(9).cuda(), torch.randint(9, (12, 4)).cuda()
assert torch.allclose(run(nn.DataParallel(net), data), run(net, data), atol=1e-4)
