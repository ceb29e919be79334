"""Building a model from the arguments that settings and saved files hold."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fedpersonal.core.inputs import blank_row, predict
from fedpersonal.core.network import Network
from fedpersonal.core.seeding import derive_seed
from fedpersonal.core.tensors import Tensors, with_prefix
from fedpersonal.errors import BadInputError, describe
from fedpersonal.models.boosting import BoostedTrees
from fedpersonal.models.context_mixing import ContextMixer
from fedpersonal.models.forest import Trees
from fedpersonal.models.gaussian_process import KernelModel
from fedpersonal.models.linear_head import LinearHead
from fedpersonal.models.mixed import MixedModel
from fedpersonal.models.neighbours import NearestRows, WithNeighbours
from fedpersonal.models.ngram import NGramModel, WithCounts
from fedpersonal.models.ridge import Linear
from fedpersonal.registry import NETWORKS
from fedpersonal.schema import Schema

# Saved models hold these keys. The first take a network's place, and the second go around one.
TABLES: dict[str, Callable[..., nn.Module]] = {
    "ngram": NGramModel,
    "context-mixing": ContextMixer,
    "forest": Trees,
    "nearest": NearestRows,
    "gp": KernelModel,
    "ridge": Linear,
    "linear-head": LinearHead,
    "mixed": MixedModel,
    "boosting": BoostedTrees,
}
WRAPPERS: dict[str, Callable[..., nn.Module]] = {"memory": WithNeighbours, "counts": WithCounts}
WRAPPED, BLEND = "network.", "blend"
# With this key, a user's model is the network with both of its adapter's factors as its own.
OWN_FACTORS = "own_factors"


def is_factor_a(name: str) -> bool:
    """By the names that `peft` and our own adapters give to LoRA's factors."""
    return not {"lora_A", "lora_embedding_A"}.isdisjoint(name.split("."))


def build_network(schema: Schema, seed: int, name: str, **arguments: Any) -> nn.Module:
    widths = {key: value for key, value in arguments.items() if key not in (*WRAPPERS, OWN_FACTORS)}
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        if name in TABLES:
            module = TABLES[name](schema, **widths)
        elif name in NETWORKS.built_in | NETWORKS.internal:
            module = NETWORKS.load(name, "model")(schema, **widths)
        else:
            module = _imported(name, schema)
    return wrapped(module, schema, arguments)


def initial_network(
    schema: Schema,
    seed: int,
    arguments: Mapping[str, Any],
    example: Tensor,
    head: str | None = None,
) -> Network:
    """The same on the server and on every node, so that frozen tensors need not travel."""
    module = build_network(schema, derive_seed(seed, "initial weights"), **arguments)
    return Network(module.to(example.device), example, schema.fields, head)


def personal_network(network: Network, schema: Schema, architecture: Mapping[str, Any]) -> Network:
    """What a user's model runs in, by its method's `architecture`. No weight is copied."""
    device = network.example.device
    if "name" in architecture:
        return Network(build_network(schema, 0, **architecture).to(device), network.example)
    if not architecture:
        return network
    if OWN_FACTORS in architecture:
        return network.unfreezing(list(filter(is_factor_a, network.frozen)))
    module = wrapped(network.module, schema, architecture).to(device)
    whole = Network(module, network.example, network.fields)
    return whole.with_frozen(with_prefix(WRAPPED, network.frozen))


def personal_weights(network: Network, shared: Tensors, personal: Tensors) -> Tensors:
    """All that such a network takes."""
    weights = network.weights() | with_prefix(WRAPPED, shared) | shared | personal
    return {name: weights[name] for name in network.names}


def saved_arguments(
    network: dict[str, Any] | None, architecture: dict[str, Any], personal: bool
) -> dict[str, Any] | None:
    """For `build_network`. None for the network of a plug-in, which only its app can build."""
    if "name" in architecture:
        return architecture
    return network and (network | architecture if personal else network)


def wrapped(module: nn.Module, schema: Schema, arguments: Mapping[str, Any]) -> nn.Module:
    for key, wrap in WRAPPERS.items():
        if key in arguments:
            return wrap(schema, module, **arguments[key])
    return module


def _imported(name: str, schema: Schema) -> nn.Module:
    build = NETWORKS.load(name, "model")
    shapes = {field.key: field.shape for field in schema.fields} or schema.input_shape
    try:
        module: nn.Module = build(shapes, schema.outputs)
        # No blank row is sure to suit several inputs, such as lengths and masks.
        width = schema.outputs if schema.fields else predict(module, blank_row(schema)).shape[-1]
    except Exception as error:
        raise BadInputError(
            f"model: `{name}` failed ({describe(error)}); it must take (input_shape, outputs), "
            f"here ({shapes}, {schema.outputs}), and return an nn.Module"
        ) from None
    if width != schema.outputs:
        raise BadInputError(
            f"model: `{name}` gives {width} outputs for a row, not {schema.outputs}"
        )
    return module
