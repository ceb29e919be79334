"""Ordinary networks, as people write them."""

from types import SimpleNamespace

import torch
from torch import nn


class Attention(nn.Module):
    def __init__(self, shape, outputs):
        super().__init__()
        self.embed = nn.Linear(1, 8)
        self.layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True)
        self.last = nn.Linear(8 * shape[0], outputs)

    def forward(self, x):
        return self.last(self.layer(self.embed(x[..., None])).flatten(1))


def weight_norm(shape, outputs):
    first = nn.utils.parametrizations.weight_norm(nn.Linear(shape[0], 16))
    return nn.Sequential(first, nn.ReLU(), nn.Linear(16, outputs))


class Query(nn.Module):
    """Hands a parameter to a submodule, as attention pooling does."""

    def __init__(self, shape, outputs):
        super().__init__()
        self.query = nn.Parameter(torch.randn(1, 16))
        self.project = nn.Linear(16, 16)
        self.first, self.last = nn.Linear(shape[0], 16), nn.Linear(16, outputs)

    def forward(self, x):
        return self.last((self.first(x) + self.project(self.query)).relu())


class Half(nn.Module):
    def __init__(self, inputs, outputs, dtype):
        super().__init__()
        self.dtype = dtype
        self.layers = nn.Sequential(nn.Linear(inputs, 16), nn.ReLU(), nn.Linear(16, outputs)).to(
            dtype
        )

    def forward(self, x):
        return self.layers(x.to(self.dtype)).float()


def bf16(shape, outputs):
    return Half(shape[0], outputs, torch.bfloat16)


def f16(shape, outputs):
    return Half(shape[0], outputs, torch.float16)


class Copying(nn.Sequential):
    def __init__(self, shape, outputs):
        super().__init__(nn.Linear(shape[0], 16), nn.ReLU(), nn.Linear(16, outputs))

    def forward(self, x):
        return super().forward(x / 2)


class InPlace(Copying):
    def forward(self, x):
        x /= 2
        return nn.Sequential.forward(self, x)


def plain(*middle):
    return nn.Sequential(nn.Linear(4, 16), *middle, nn.ReLU(), nn.Linear(16, 3))


def tied():
    model = plain(nn.Tanh(), nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 16))
    model[4].weight = model[2].weight
    return model


def used_twice():
    layer = nn.Linear(16, 16)
    return plain(nn.Tanh(), layer, nn.Tanh(), layer)


def with_a_layer_in_eval():
    model = plain(nn.BatchNorm1d(16), nn.Dropout(0.5))
    model[1].running_mean.normal_()
    model[1].eval(), model[2].eval()
    return model


def frozen_encoder():
    model = plain()
    model[0].requires_grad_(False)
    return model


class LoRA(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.base = nn.Linear(width, width).requires_grad_(False)
        self.down, self.up = nn.Linear(width, 2, bias=False), nn.Linear(2, width, bias=False)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


class Parts(nn.Module):
    """An encoder and a head, under the given names."""

    def __init__(self, encoder="encoder", head="classifier"):
        super().__init__()
        self.names = encoder, head
        self.add_module(encoder, nn.Sequential(nn.Linear(4, 6), nn.Tanh()))
        self.add_module(head, nn.Sequential(nn.Linear(6, 5), nn.Tanh(), nn.Linear(5, 3)))

    def forward(self, x):
        encoder, head = map(self.get_submodule, self.names)
        return head(encoder(x))


class Spread(Parts):
    def forward(self, left, right):
        return super().forward(torch.cat([left, right], 1))


class OneDictionary(Parts):
    def forward(self, batch):
        return super().forward(torch.cat([batch["left"], batch["right"]], 1))


class OneTuple(Parts):
    def forward(self, both):
        return super().forward(torch.cat(both, 1))


class WithLogits(Parts):
    def forward(self, x):
        return SimpleNamespace(logits=super().forward(x), loss=None)


class LogSoftmax(Parts):
    def forward(self, x):
        return super().forward(x).log_softmax(1)


class LanguageModel(nn.Module):
    def __init__(self, tie=False):
        super().__init__()
        self.embed, self.mix, self.lm_head = nn.Embedding(6, 8), nn.Linear(8, 8), nn.Linear(8, 6)
        if tie:
            self.lm_head.weight = self.embed.weight

    def forward(self, input_ids, attention_mask=None):
        mask = input_ids > 0 if attention_mask is None else attention_mask
        return self.lm_head(self.mix((self.embed(input_ids) * mask[..., None]).cumsum(1)).tanh())
