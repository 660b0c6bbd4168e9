"""A margin head scatters labels into a one-hot tensor on a formatted device string."""
import torch
import torch.nn as nn
import torch.nn.functional as F


class Margin(nn.Module):
    def __init__(self, dim, classes, gpu=0):
        super().__init__()
        self.gpu = gpu
        self.weight = nn.Parameter(torch.randn(classes, dim))

    def forward(self, feats, label):
        cosine = F.linear(F.normalize(feats), F.normalize(self.weight))
        hot = torch.zeros(cosine.size(), device="cuda:%d" % self.gpu)
        hot.scatter_(1, label.view(-1, 1).long(), 1)
        return 30 * (cosine - 0.35 * hot)


head = nn.DataParallel(Margin(4, 6).cuda())
assert head(torch.randn(8, 4).cuda(), torch.randint(6, (8,)).cuda()).shape == (8, 6)
