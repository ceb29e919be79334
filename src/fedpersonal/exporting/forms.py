"""Models in a form whose steps and shapes do not depend on their rows, as ONNX needs."""

from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from fedpersonal.models.adapters import Adapted
from fedpersonal.models.blend import BlendedModel
from fedpersonal.models.boosting import BoostedTrees
from fedpersonal.models.factory import TABLES, WRAPPERS
from fedpersonal.models.forest import Trees
from fedpersonal.models.gaussian_process import KernelModel
from fedpersonal.models.linear_head import LinearHead
from fedpersonal.models.mixed import MixedModel
from fedpersonal.models.ridge import HASHED_INPUTS, Linear, hashed_places
from fedpersonal.models.tables import Tables
from fedpersonal.schema import Schema

Form = TypeVar("Form", bound=nn.Module)


def _sparse_columns(schema: Schema, inputs: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """For each, the numbers of its ids or n-grams among all, and 1 where there is one."""
    start, first = schema.dense_width, 0
    for column in (column for column in schema.columns if column.size):
        slots = inputs[:, start : start + column.width]
        yield slots.long() + first, (slots != 0).float()
        start, first = start + column.width, first + column.size


class _Mixed(MixedModel):
    def sparse_scores(self, inputs: Tensor, weights: Tensor) -> Tensor:
        scores = torch.zeros(())
        for numbers, filled in _sparse_columns(self.schema, inputs):
            values = self.rarity[places := self.places[numbers]] * filled
            values = values / values.square().sum(1, keepdim=True).sqrt().clamp(min=1e-6)
            scores = scores + (weights[places] * values[..., None]).sum(1)
        return scores


class _Linear(Linear):
    def terms(self, inputs: Tensor) -> Tensor:
        inputs = inputs.flatten(1).float()
        if self._schema.dense_width == inputs.shape[1]:
            return inputs
        hashed = inputs.new_zeros(inputs.shape[0], HASHED_INPUTS)
        for numbers, filled in _sparse_columns(self._schema, inputs):
            places, signs = hashed_places(numbers)
            values = signs * filled * filled.sum(1, keepdim=True).clamp(min=1).rsqrt()
            hashed = hashed.scatter_add(1, places, values)
        return torch.cat([inputs[:, : self._schema.dense_width], hashed], 1)


class _Trees(Trees):
    """Every row takes as many steps as the deepest leaf needs."""

    depth: int

    def mean_answers(self, inputs: Tensor, nodes: Tensor) -> Tensor:
        for _ in range(self.depth):
            nodes = self.step(inputs, nodes)
        return self.answers[self.answer[nodes]].mean(1)


class _Blend(BlendedModel):
    """Which parts have a share is settled beforehand."""

    _places: list[int] = []


# The other tables search or count, with sizes that depend on the rows.
FORMS: dict[object, type[Tables]] = {
    MixedModel: _Mixed,
    Linear: _Linear,
    Trees: _Trees,
    BoostedTrees: BoostedTrees,
    KernelModel: KernelModel,
    LinearHead: LinearHead,
}


def is_exportable(architecture: Mapping[str, Any]) -> bool:
    """Of a method, whose own network may still turn out not to be."""
    if "name" in architecture and TABLES.get(architecture["name"]) not in FORMS:
        return False
    return not architecture.keys() & WRAPPERS.keys()


class NotExportableError(Exception):
    """Why a model cannot be written as ONNX."""


class SearchesError(NotExportableError):
    """The fault lies with the method, and not with a network that other methods have too."""


def exportable(model: nn.Module) -> nn.Module:
    """A module that gives the same. `model` stays as it is."""
    if isinstance(model, BlendedModel):
        blend = _as(_Blend, model)
        blend.parts = nn.ModuleDict({key: exportable(part) for key, part in model.parts.items()})
        blend._places = model._places
        return blend
    if type(model) in FORMS:
        form = _as(FORMS[type(model)], model)
        form._buffers = {  # ONNX gathers only by indices of 64 bits
            name: own if own.is_floating_point() else own.long()
            for name, own in model.named_buffers()
        }
        if isinstance(form, _Trees):
            form.depth = _depth(form)
        return form
    if any(isinstance(module, Tables) for module in model.modules()):
        raise SearchesError("it searches the rows or counts that it holds")
    return model.merged() if isinstance(model, Adapted) else model


def _as(form: type[Form], model: nn.Module) -> Form:
    module = form.__new__(form)
    module.__dict__.update(model.__dict__, _modules=dict(model._modules))
    return module


def _depth(trees: Trees) -> int:
    depth, nodes = 0, trees.roots
    while len(inner := nodes[trees.children_of[nodes, 0] != nodes]):
        depth, nodes = depth + 1, trees.children_of[inner].flatten()
    return depth
