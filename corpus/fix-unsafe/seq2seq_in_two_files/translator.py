"""A time-major encoder and decoder."""
import torch
from torch import nn


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(9, 4)
        self.rnn = nn.LSTM(4, 5)

    def forward(self, src):
        _, (hidden, cell) = self.rnn(self.embedding(src))
        return hidden, cell


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(9, 4)
        self.rnn = nn.LSTM(4, 5)
        self.out = nn.Linear(5, 9)

    def forward(self, word, hidden, cell):
        output, (hidden, cell) = self.rnn(self.embedding(word.unsqueeze(0)), (hidden, cell))
        return self.out(output.squeeze(0)), hidden, cell


class Seq2Seq(nn.Module):
    def __init__(self, encoder, decoder):
        super().__init__()
        self.encoder = encoder
        self.decoder = decoder

    def forward(self, src, trg, forcing=1.0):
        batch_size = trg.shape[1]
        outputs = torch.zeros(trg.shape[0], batch_size, 9).to(src.device)
        hidden, cell = self.encoder(src)
        for t in range(1, trg.shape[0]):
            outputs[t], hidden, cell = self.decoder(trg[t - 1], hidden, cell)
        return outputs
