"""A length-aware RNN."""
import torch

from torch.nn.utils.rnn import pack_padded_sequence as pack, pad_packed_sequence as unpack


def run_packed(rnn, x, lengths):
    out, _ = rnn(pack(x, lengths.tolist(), True, enforce_sorted=False))
    return unpack(out, True)[0]
