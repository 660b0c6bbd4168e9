import torch.nn as nn


def set_mode(net, training):
    net.train(training)


def load_teacher(device):
    net = nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.5)).to(device)
    set_mode(net, False)
    return net
