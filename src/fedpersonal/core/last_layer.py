"""A network's last dense layer, and the features that enter it."""

from collections.abc import Callable

from torch import Tensor, nn

from fedpersonal.errors import BadInputError


def last_layer(module: nn.Module) -> tuple[str, nn.Linear]:
    """With the prefix of its tensors' names."""
    for name, layer in reversed(list(module.named_modules())):
        if isinstance(layer, nn.Linear) and layer.bias is not None:
            return f"{name}." if name else "", layer
    raise _unfit(module)


def features_and_outputs(module: nn.Module, forward: Callable[[], Tensor]) -> tuple[Tensor, Tensor]:
    """`forward` runs the module once."""
    seen: list[tuple[Tensor, Tensor]] = []
    _, layer = last_layer(module)
    with layer.register_forward_hook(lambda _, inputs, outputs: seen.append((inputs[0], outputs))):
        outputs = forward()
    if not seen or seen[-1][1] is not outputs:
        raise _unfit(module)
    return seen[-1]


def _unfit(module: nn.Module) -> BadInputError:
    return BadInputError(
        f"this method needs a last layer that is an nn.Linear, unlike {type(module).__name__}'s"
    )
