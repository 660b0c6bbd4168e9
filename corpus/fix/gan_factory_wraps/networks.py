"""Network factories."""
import torch.nn as nn


def init_net(net, gpu_ids):
    if len(gpu_ids) > 0:
        net.to(gpu_ids[0])
        net = nn.DataParallel(net, gpu_ids)
    return net


def define_generator(gpu_ids):
    return init_net(nn.Sequential(nn.Linear(3, 5), nn.Linear(5, 2)), gpu_ids)
