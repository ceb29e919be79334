"""Finding a network's head and its last dense layer by what they do, not by their names."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from fedpersonal.core.inputs import call
from fedpersonal.errors import BadInputError


def find_head(module: nn.Module, inputs: Any, name: str | None = None) -> tuple[str, int] | None:
    """The name of the largest submodule that gives the outputs, and the width of its input.

    It runs once, on one tensor, has weights to train, and leaves some weights to the encoder.
    """
    total, calls = _count(module), defaultdict(list)
    candidates = {
        path: layer
        for path, layer in module.named_modules()
        if name in (None, path)
        and _count(layer) < total
        and any(weight.requires_grad for weight in layer.parameters())
    }
    with ExitStack() as hooks:
        for layer in candidates.values():
            hook = layer.register_forward_hook(
                lambda own, *passed: calls[own].append(passed), with_kwargs=True
            )
            hooks.enter_context(hook)
        outputs = call(module, inputs)
    for path, layer in candidates.items():
        match calls[layer]:
            case [([Tensor() as features], kwargs, Tensor() as own)] if not kwargs:
                if own.numel() == outputs.numel() and _gives_outputs(module, layer, own, inputs):
                    return path, features.shape[-1]
    if name is not None:
        raise BadInputError(
            f"head: `{name}` is not a submodule that gives the network's outputs from one tensor"
        )
    return None


def _count(module: nn.Module) -> int:
    return len(list(module.parameters()))


def _gives_outputs(module: nn.Module, layer: nn.Module, like: Tensor, inputs: Any) -> bool:
    """Tried with made-up values, because a last layer of zeros would agree with anything."""
    marker = torch.linspace(-1, 2, like.numel()).view(like.shape).to(like)
    with layer.register_forward_hook(lambda *_: marker.clone()):
        outputs = call(module, inputs).float().flatten()
    # After a log-softmax, the logits still mean the same.
    same = marker.float(), marker.float().log_softmax(-1)
    return any(outputs.allclose(each.flatten(), atol=0.02) for each in same)


def last_layer(
    module: nn.Module,
    forward: Callable[..., Tensor],
    *arguments: Any,
    per_user: Callable[[Any], Any] = lambda function: function,
) -> tuple[str, Tensor, Tensor]:
    """The prefix of the dense layer that gives `forward`'s outputs, its inputs, and the outputs."""
    ran: list[tuple[str, Tensor, Tensor]] = []

    def recorder(prefix: str) -> Callable[..., None]:
        return lambda _, args, outputs: ran.append((prefix, args[0], outputs))

    def recorded(*own: Any) -> tuple[Tensor, ...]:
        """A layer's values can leave vmap only as results."""
        outputs = forward(*own)
        if not ran:
            return (outputs,)
        return (outputs, ran[-1][1]) if ran[-1][2] is outputs else (outputs, *ran[-1][1:])

    with ExitStack() as hooks:
        for name, layer in module.named_modules():
            if isinstance(layer, nn.Linear):
                hooks.enter_context(layer.register_forward_hook(recorder(name and f"{name}.")))
        outputs, *seen = per_user(recorded)(*arguments)
    if seen and all(own.shape == outputs.shape and _same_logits(own, outputs) for own in seen[1:]):
        return ran[-1][0], seen[0].to(outputs.dtype), outputs
    raise BadInputError(
        f"this method needs a last layer that is an nn.Linear, unlike {type(module).__name__}'s"
    )


def _same_logits(own: Tensor, outputs: Tensor) -> bool:
    return own.float().log_softmax(-1).allclose(outputs.float().log_softmax(-1), 0, 1e-4, True)
