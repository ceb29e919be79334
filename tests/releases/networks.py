from torch import nn


def partly_frozen(shape, outputs):
    first = nn.Linear(shape[0], 6).requires_grad_(False)
    return nn.Sequential(first, nn.Tanh(), nn.Linear(6, outputs))
