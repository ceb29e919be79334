"""What a method's steps return, checked where the cause of a mistake can still be named."""

from collections.abc import Iterator
from itertools import repeat

import torch

from fedpersonal.core.tensors import Tensors, floating
from fedpersonal.methods.base import Client, ClientUpdate, Method, Server
from fedpersonal.privacy.settings import PrivacySettings, refusal
from fedpersonal.schema import NetworkInfo, Schema


def personal_names(method: Method, network: NetworkInfo) -> set[str]:
    given = method.personal(network)
    names = [given] if isinstance(given, str) else given
    return {network.aliases.get(name, name) for name in names} - set(network.frozen)


def uploaded(
    shared: Tensors, personal: set[str], network: NetworkInfo, privacy: PrivacySettings
) -> Tensors:
    """With an epsilon, buffers stay as they are: they hold constants or counts, not weights."""
    sent = {name: tensor for name, tensor in shared.items() if name not in personal}
    if not privacy.epsilon:
        return sent
    if name := next((name for name in sent if name.endswith("running_var")), None):
        raise refusal(
            f"noise would make the variances in `{name}` negative; "
            "use GroupNorm or LayerNorm in place of BatchNorm"
        )
    return {name: t for name, t in floating(sent).items() if name not in network.buffers}


def dp_sgd_epochs(method: Method, schema: Schema) -> int | None:
    """None also where one row is in others' inputs, as a lag or as a token of their context."""
    return method.dp_sgd_epochs if method.uses_dp_sgd and schema.rows_are_apart else None


def client_update(method: Method, client: Client, personal: set[str]) -> ClientUpdate:
    update = method.client_update(client)
    if not isinstance(update, ClientUpdate):
        raise TypeError(f"`client_update` must return a ClientUpdate, not {type(update).__name__}")
    if client.dp_sgd and client.dp_sgd.taken < client.dp_sgd.steps:
        raise refusal(f"`{method.name}` says that it uses DP-SGD, and it did not")
    # Running the network has changed its buffers in place.
    buffers = client.weights.keys() & client.learner.network.buffers
    tensors = update.tensors | {name: client.weights[name] for name in sorted(buffers)}
    if unknown := personal - tensors.keys() - client.weights.keys():
        raise ValueError(f"`personal` names `{min(unknown)}`, which is not in the `state_dict`")
    if method.keeps_state and (missing := personal - tensors.keys()):
        raise ValueError(f"`client_update` must return the personal `{min(missing)}` too")
    if not method.keeps_state and (extra := tensors.keys() - client.weights.keys()):
        raise ValueError(f"`client_update` returns `{min(extra)}`; to share it, give it in `init`")
    return ClientUpdate(tensors, torch.as_tensor(update.loss), update.weight)


def server_update(method: Method, weights: Tensors, mean: Tensors, server: Server) -> Tensors:
    shapes = {name: tensor.shape for name, tensor in weights.items()}
    new = method.server_update(weights, mean, server)
    for name, shape in shapes.items():
        if not isinstance(new, dict) or getattr(new.get(name), "shape", None) != shape:
            raise ValueError(f"it must return a dictionary with `{name}` of shape {list(shape)}")
    # A checkpoint holds tensors alone.
    server.state.update({name: torch.as_tensor(value) for name, value in server.state.items()})
    return new


def personalize(method: Method, client: Client) -> Iterator[Tensors]:
    """Without end: the last model that the method gives stands for all later epochs."""
    models, last = method.personalize(client), None
    for last in [models] if isinstance(models, dict) else models or ():
        yield last
    if last is None:
        raise TypeError("`personalize` must yield the user's weights")
    yield from repeat(last)
