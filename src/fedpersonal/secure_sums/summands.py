"""Each kind of reply as a part of a sum, and the total as the replies that it stands for.

A part takes every figure that depends on the rows out of the users' results.
"""

from collections.abc import Collection, Sequence

import torch

from fedpersonal import protocol
from fedpersonal.core.tensors import Tensors, upcast
from fedpersonal.errors import BadInputError, MethodFailedError
from fedpersonal.methods.exchange import COHORT, Result
from fedpersonal.privacy.aggregators import Gaussian
from fedpersonal.secure_sums.ring import NARROW, WIDE, Ring

FIGURES = "secure sums/figures"
# They train nothing for others. A real node exports a model only if its own config allows it.
_UNSUMMED = (
    *(protocol.EVALUATE, protocol.PERSONALIZE, protocol.FORGET, protocol.HELD),
    *(protocol.EXPORT, protocol.BLEND, protocol.BACKUP, protocol.RESTORE),
)


class Summand:
    """A cohort's sum, which travels as the result of one of its users."""

    # Whether the sum would change its meaning without a node.
    needs_every_node = True

    def __init__(self, request: protocol.Request) -> None:
        self.request = request
        self.noise = request.aggregator if isinstance(request.aggregator, Gaussian) else None

    @property
    def ring(self) -> Ring:
        """Noise needs steps that are much coarser than the gaps between its doubles."""
        return NARROW if self.noise else WIDE

    def part(self, results: Sequence[Result], tensors: Tensors) -> Tensors:
        """On the node, from its plain reply. It is empty if the node has nothing to add."""
        return next(iter(protocol.by_number(tensors).values()), {})

    def told(self, result: Result) -> Result:
        """What the server learns of one user."""
        return result

    def restore(
        self, total: Tensors, types: dict[str, torch.dtype], results: list[Result]
    ) -> Tensors:
        """On the server: changes the `results` of the nodes that count, and gives any update.

        `total` is in double precision, and `types` are those of the parts.
        """
        carrier = next((result for result in results if not result.error), results[0])
        carrier.tensors = {name: _cast(name, own, types[name]) for name, own in total.items()}
        return {}


class Updates(Summand):
    """A round's: each node's change times its weight, and its users' weights, losses and FLOPs."""

    needs_every_node = False
    ring = NARROW

    def __init__(
        self, request: protocol.Request, shared: Tensors, buffers: Collection[str]
    ) -> None:
        super().__init__(request)
        self._origin = request.method.origin({n: upcast(t) for n, t in shared.items()}, buffers)

    def part(self, results: Sequence[Result], tensors: Tensors) -> Tensors:
        if self.noise:  # it is a sum already, and nothing without noise may go with it
            return tensors
        if not (trained := [result for result in results if result.weight]):
            return {}
        weight = sum(result.weight or 0 for result in trained)
        losses = [result.loss for result in trained if result.loss is not None]
        flops = sum(result.flops for result in trained) * self.ring.step
        changes = {
            name: (own.double() - self._from(name)) * weight for name, own in tensors.items()
        }
        figures = torch.tensor([weight, sum(losses), len(losses), flops], dtype=torch.float64)
        return changes | {FIGURES: figures}

    def told(self, result: Result) -> Result:
        changes = {"weight": result.weight and 1.0, "loss": None, "flops": 0}
        return result.model_copy(update=changes)

    def restore(
        self, total: Tensors, types: dict[str, torch.dtype], results: list[Result]
    ) -> Tensors:
        if self.noise:
            return {name: own.to(types[name]) for name, own in total.items()}
        weight, loss, losses, flops = total.pop(FIGURES).tolist()
        if weight <= 0:
            raise MethodFailedError(
                f"{self.request.method.label}: its users' weights are too small for a secure sum, "
                f"whose step is {self.ring.step:.2g}"
            )
        trained = [result for result in results if result.weight]
        for result in trained:
            result.weight, result.loss = weight / len(trained), loss / losses if losses else None
        for result in trained[:1]:
            result.flops = round(flops / self.ring.step)
        means = {name: own / weight + self._from(name) for name, own in total.items()}
        # A counter cannot take the nodes' maximum, so it takes their mean.
        return {
            name: _cast(name, own, self._origin.get(name, torch.zeros(())).dtype)
            for name, own in means.items()
        }

    def _from(self, name: str) -> torch.Tensor:
        return self._origin.get(name, torch.zeros(())).double()


class Scores(Summand):
    """Validation scores. Each user then stands for the mean, by which a round is chosen."""

    needs_every_node = False
    ring = WIDE

    def part(self, results: Sequence[Result], tensors: Tensors) -> Tensors:
        if not any(result.scores for result in results):
            return {}
        return {
            f"{epochs}/{metric}": torch.tensor([sum(own), len(own)], dtype=torch.float64)
            for epochs in self.request.epochs
            for metric in self.request.metrics
            for own in [_scores(results, epochs, metric)]
        }

    def told(self, result: Result) -> Result:
        return result.model_copy(update={"scores": {epochs: {} for epochs in result.scores}})

    def restore(
        self, total: Tensors, types: dict[str, torch.dtype], results: list[Result]
    ) -> Tensors:
        means = {
            epochs: {metric: float(own[0] / own[1]) for metric, own in sums.items() if own[1]}
            for epochs, sums in protocol.by_number(total).items()
        }
        for result in results:
            result.scores = {epochs: means.get(epochs, {}) for epochs in result.scores}
        return {}


def is_summed(request: protocol.Request) -> bool:
    task = request.task
    validates = task == protocol.EVALUATE and request.validating
    return request.privacy.secure_sums and (
        validates or task == protocol.TRAIN or task.startswith(COHORT)
    )


def check_request(request: protocol.Request) -> None:
    """Server and node both refuse what would pass a secure sum by."""
    if not request.privacy.secure_sums:
        if isinstance(request.aggregator, Gaussian) and request.aggregator.masked:
            raise BadInputError("a share of the noise is too little without `privacy.secure_sums`")
        return
    if request.private:
        raise BadInputError(
            "Flower's privacy wrappers and mods need each node's update, which "
            "`privacy.secure_sums` hides; use `privacy.epsilon` instead"
        )
    if not (is_summed(request) or request.task in _UNSUMMED):
        raise BadInputError(
            f"`{request.method.label}` cannot run with `privacy.secure_sums`: its task "
            f"`{request.task}` answers for one user, and that is no sum"
        )


def summand(request: protocol.Request, shared: Tensors, buffers: Collection[str]) -> Summand:
    if request.task == protocol.TRAIN:
        return Updates(request, shared, buffers)
    return Scores(request) if request.task == protocol.EVALUATE else Summand(request)


def _scores(results: Sequence[Result], epochs: int, metric: str) -> list[float]:
    return [own[metric] for result in results if metric in (own := result.scores.get(epochs, {}))]


def _cast(name: str, total: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Every part may fit its type, and the sum not."""
    cast = total.to(dtype) if dtype.is_floating_point else total.round().to(dtype)
    # Beyond 2**53, doubles skip whole numbers.
    exact = (cast == total.round()) & (total.abs() < 2**53)
    if not (cast.isfinite() if dtype.is_floating_point else exact).all():
        raise MethodFailedError(f"the secure sum `{name}` is out of the range of {dtype}")
    return cast
