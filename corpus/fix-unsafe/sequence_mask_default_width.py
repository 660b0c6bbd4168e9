"""A mask helper takes its width from the lengths unless it is given one."""
import torch
from torch import nn


def sequence_mask(lengths, max_len=None):
    if max_len is None:
        max_len = lengths.max()
    return torch.arange(max_len, device=lengths.device) < lengths.unsqueeze(1)


class Pool(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(3, 2)

    def forward(self, frames, frame_lengths):
        mask = sequence_mask(frame_lengths)
        return (self.fc(frames) * mask.unsqueeze(2)).sum(1)


net, frames = Pool().cuda(), torch.randn(4, 5, 3).cuda()
lengths = torch.tensor([5, 4, 3, 2]).cuda()
assert torch.allclose(nn.DataParallel(net)(frames, lengths), net(frames, lengths), atol=1e-4)
