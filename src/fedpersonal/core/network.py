"""Any PyTorch module as a function of explicit weights.

One resident module serves every user. Its frozen tensors stay in it, and all others are passed in.
"""

import copy
from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, Literal, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.modules.batchnorm import _BatchNorm

from fedpersonal.core.head import find_head
from fedpersonal.core.inputs import arguments, evaluating, input_dtype, logits, unpack
from fedpersonal.core.sequential import Direct, direct_calls, has_hooks
from fedpersonal.core.tensors import LOW_PRECISION, Tensors, upcast
from fedpersonal.errors import BadInputError
from fedpersonal.schema import InputField, NetworkInfo

NO_HEAD = (
    "a network that ends in a head: a submodule with weights that gives the outputs from one "
    "tensor of features, after other layers with weights"
)

Part = Literal["whole", "encoder", "head"]


class _Part(NamedTuple):
    """`slots` has, for each place where the module holds a tensor, that tensor's name."""

    module: nn.Module
    slots: dict[str, str]
    dtype: torch.dtype | None


class _HeadReachedError(Exception):
    pass


class Network:
    """`example` is a batch of inputs. `head` names a submodule, or else one is looked for.

    Parameters without `requires_grad` are frozen, and so are the buffers of a layer in `eval()`.
    A tied tensor goes by its first name.
    """

    def __init__(
        self,
        module: nn.Module,
        example: Tensor,
        fields: Sequence[InputField] = (),
        head: str | None = None,
    ) -> None:
        # A whole module in `eval()` was only loaded that way. A layer within one was put there.
        self.module = module if module.training else module.train()
        self.example, self.fields, self._head_name = example, fields, head
        self.layers = list(module.modules())
        self._tensors: dict[str, Tensor] = {}
        self._names: dict[int, str] = {}
        self.aliases: dict[str, str] = {}
        for name, tensor in module.state_dict(keep_vars=True).items():
            if self._names.setdefault(id(tensor), name) == name:
                self._tensors[name] = tensor
            else:
                self.aliases[name] = self._names[id(tensor)]
        changing = {id(b) for layer in self.layers if layer.training for b in layer.buffers(False)}
        self.trainable = tuple(name for name, t in self._tensors.items() if t.requires_grad)
        self.buffers = tuple(name for name, t in self._tensors.items() if id(t) in changing)
        roles = {*self.trainable, *self.buffers}
        self.names = tuple(name for name in self._tensors if name in roles)
        self.frozen = {name: t.detach() for name, t in self._tensors.items() if name not in roles}
        self._replaced: Tensors = {}
        self._low = {n: t.dtype for n, t in self._tensors.items() if t.dtype in LOW_PRECISION}
        self._batch_norms = [layer for layer in self.layers if isinstance(layer, _BatchNorm)]
        self._whole = self._part(module)
        self._direct: dict[tuple[Part, bool], Direct | None] = {}
        self.dtype = self._whole.dtype

    def weights(self) -> Tensors:
        """The module's own values of all that is passed in."""
        return {name: upcast(self._tensors[name].detach()) for name in self.names}

    def with_frozen(self, frozen: Tensors) -> Self:
        """With other values for frozen tensors. The module itself stays as it is."""
        changed = copy.copy(self)
        changed._replaced = {name: t.to(self.frozen[name]) for name, t in frozen.items()}
        changed.frozen = self.frozen | changed._replaced
        return changed

    def unfreezing(self, names: Collection[str]) -> Self:
        """With these frozen tensors as trainable ones. The module itself stays as it is."""
        changed = copy.copy(self)
        changed.__dict__.pop("info", None)
        changed._tensors = self._tensors | {name: self.frozen[name] for name in names}
        changed.trainable, changed.names = (*self.trainable, *names), (*self.names, *names)
        changed.frozen = {name: t for name, t in self.frozen.items() if name not in names}
        changed._replaced = {name: t for name, t in self._replaced.items() if name not in names}
        return changed

    def __call__(self, weights: Tensors, inputs: Tensor) -> Tensor:
        return self._run(self._whole, weights, inputs, self.fields)

    def encode(self, weights: Tensors, inputs: Tensor) -> Tensor:
        """The features that enter the head. The encoder is all that runs before it."""
        features: list[Tensor] = []

        def stop(_: nn.Module, args: tuple[Any, ...]) -> None:
            features.append(upcast(args[0]))
            raise _HeadReachedError

        with self._head.module.register_forward_pre_hook(stop), suppress(_HeadReachedError):
            self(weights, inputs)
        return features[0]

    def classify(self, weights: Tensors, features: Tensor) -> Tensor:
        return self._run(self._head, weights, features, ())

    def direct(self, part: Part, stacked: bool) -> Direct | None:
        """The same function as direct calls, where there are such. They have run only on a CPU."""
        plain = not (self.frozen or self.buffers or self.fields or self._low)
        if not plain or not self.example.is_cpu or has_hooks(self.layers):
            return None
        if (part, stacked) not in self._direct:
            module = self._head.module if part == "head" else self.module
            before = self._head.module if part == "encoder" else None
            self._direct[part, stacked] = direct_calls(module, self._names, stacked, before)
        return self._direct[part, stacked]

    def _run(
        self, part: _Part, weights: Tensors, inputs: Tensor, fields: Sequence[InputField]
    ) -> Tensor:
        given = weights | self._replaced if self._replaced else weights
        cast = {name: given[name].to(dtype) for name, dtype in self._low.items() if name in given}
        own = {
            slot: cast[name] if name in cast else given[name]
            for slot, name in part.slots.items()
            if name in self._replaced or name not in self.frozen
        }
        args, kwargs = arguments(part.module, unpack(inputs, fields, part.dtype))
        try:
            # A lone row has no variance, so BatchNorm takes its running statistics for it.
            with evaluating(self._batch_norms if len(inputs) == 1 else ()):
                return logits(functional_call(part.module, own, args, kwargs, tie_weights=False))
        finally:
            for name in cast.keys() & self.buffers:  # the module changed the 16-bit copy
                weights[name].copy_(cast[name])

    def _part(self, module: nn.Module) -> _Part:
        slots = {
            slot: self._names[id(tensor)]
            for prefix, layer in module.named_modules()
            for members in (layer.named_parameters, layer.named_buffers)
            for slot, tensor in members(prefix, recurse=False, remove_duplicate=False)
            if id(tensor) in self._names
        }
        return _Part(module, slots, input_dtype(module))

    @cached_property
    def _found_head(self) -> tuple[str, int] | None:
        inputs = unpack(self.example, self.fields, self._whole.dtype)
        with torch.no_grad(), evaluating(self.layers):
            return find_head(self.module, inputs, self._head_name)

    @cached_property
    def _head(self) -> _Part:
        if self._found_head is None:
            raise BadInputError(f"this method needs {NO_HEAD}")
        return self._part(self.module.get_submodule(self._found_head[0]))

    @cached_property
    def head_names(self) -> tuple[str, ...]:
        """A tensor that is tied to the encoder's is the encoder's, if the head has others."""
        prefix, held = f"{(self._found_head or ('',))[0]}.", set(self._head.slots.values())
        outside = {name for slot, name in self._whole.slots.items() if not slot.startswith(prefix)}
        own = held - outside if (held - outside) & set(self.trainable) else held
        return tuple(name for name in self.names if name in own)

    @cached_property
    def dense(self) -> tuple[str, ...]:
        """The names of the dense layers' weights."""
        held = {id(layer.weight) for layer in self.layers if type(layer) is nn.Linear}
        return tuple(name for name, tensor in self._tensors.items() if id(tensor) in held)

    @cached_property
    def info(self) -> NetworkInfo:
        head, width = (self.head_names, self._found_head[1]) if self._found_head else ((), None)
        frozen = tuple(self.frozen)
        return NetworkInfo(self.trainable, self.buffers, frozen, self.aliases, head, width)
