import os

import torch


def linear():
    layer = torch.nn.Linear(8, 4, bias=False)
    layer.weight.data = (torch.arange(32.0).reshape(4, 8) % 5 - 2) / 8
    return torch.nn.Sequential(layer)


class Fails(torch.nn.Module):
    def forward(self, x):
        raise ValueError("it broke")


class Crashes(torch.nn.Module):
    def forward(self, x):
        os.abort()


class Exhausts(torch.nn.Module):
    def forward(self, x):
        return torch.empty(2**50)
