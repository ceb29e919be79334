"""Next tokens from counts: the baseline that a sceptic would try first."""

from collections.abc import Iterator
from typing import Annotated, Any, ClassVar

from pydantic import Field

from fedpersonal.core.examples import Examples
from fedpersonal.core.tensors import Tensors, with_prefix
from fedpersonal.methods.base import Client
from fedpersonal.methods.exchange import ExchangeMethod, Federation
from fedpersonal.methods.knn_per import Interpolating
from fedpersonal.methods.pooling import Pooling
from fedpersonal.models.ngram import NGramModel
from fedpersonal.privacy.settings import PrivacySettings
from fedpersonal.settings import NonNegative, Positive, Share

Order = Annotated[int, Field(ge=1, le=32)]


class NGram(Pooling):
    """Interpolated counts of the user's own tokens and, at a lower weight, of all users' pooled."""

    reads_tokens: ClassVar[bool | None] = True
    rounds_per_user: ClassVar[float] = 0.5
    tuned: ClassVar[tuple[str, ...]] = ("smoothing", "pooled_weight")

    order: Order = 7
    """The longest run of tokens that is counted."""
    smoothing: Positive = 0.3
    """The weight of shorter contexts. At 1 this is Witten and Bell's rule."""
    pooled_weight: NonNegative = 0.03
    """What a pooled count is worth beside one of the user's own. At 0 no sample moves."""

    @property
    def architecture(self) -> dict[str, Any]:
        return {"name": "ngram", "order": self.order, "smoothing": self.smoothing}

    @property
    def shares_samples(self) -> bool:  # type: ignore[override]
        return self.pooled_weight > 0

    def prepare(self, federation: Federation, shared: Tensors) -> Tensors:
        return super().prepare(federation, shared) if self.shares_samples else shared

    def why_no_epsilon(self, privacy: PrivacySettings) -> str | None:
        return super().why_no_epsilon(privacy) if self.shares_samples else None

    def train_pooled(self, client: Client, rows: Examples) -> Tensors:
        return _counts(client, self.order, rows, self.pooled_weight).state_dict()

    def personalize(self, client: Client) -> Iterator[Tensors]:
        model = _counts(client, self.order, client.rows.all)
        if client.weights:
            model.add(**client.weights)
        yield model.state_dict()


class NGramCache(ExchangeMethod):
    """A user's own counts, in which the tokens of the input count too, and the latest the most."""

    reads_tokens: ClassVar[bool | None] = True
    is_floor: ClassVar[bool] = True
    rounds_per_user: ClassVar[float] = 0.5
    tuned: ClassVar[tuple[str, ...]] = ("smoothing", "cache_weight")

    order: Order = 9
    """The longest run of tokens that is counted."""
    smoothing: Positive = 8.0
    """The weight of shorter contexts. At 1 this is Witten and Bell's rule."""
    cache_weight: Positive = 20.0
    """What the input's last token counts for. Earlier ones fall off by the root of their lag."""

    @property
    def architecture(self) -> dict[str, Any]:
        return {"name": "ngram"} | self.model_dump(include={"order", "smoothing", "cache_weight"})

    def personalize(self, client: Client) -> Iterator[Tensors]:
        yield _counts(client, self.order, client.rows.all).state_dict()


class NGramMix(Interpolating):
    """A user's own counts, mixed with a shared network that knows what follows tokens new to it."""

    reads_tokens: ClassVar[bool | None] = True
    tuned: ClassVar[tuple[str, ...]] = ("smoothing", "network_share")

    order: Order = 9
    """The longest run of tokens that is counted."""
    smoothing: Positive = 1.0
    """The weight of shorter contexts. At 1 this is Witten and Bell's rule."""
    network_share: Share = 0.5
    """The shared network's share of each probability."""

    @property
    def architecture(self) -> dict[str, Any]:
        return {"counts": self.model_dump(include={"order", "smoothing", "network_share"})}

    def personalize(self, client: Client) -> Iterator[Tensors]:
        yield with_prefix("counts.", _counts(client, self.order, client.rows.all).state_dict())


def _counts(client: Client, order: int, rows: Examples, weight: float = 1.0) -> NGramModel:
    model = NGramModel(client.schema, order).to(rows.inputs.device)
    model.count(rows, weight)
    return model
