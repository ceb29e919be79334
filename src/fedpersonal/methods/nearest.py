"""No federation and no network: a user answers as it did for the nearest of its own rows."""

from collections.abc import Iterator
from typing import Any, ClassVar

from fedpersonal.core.tensors import Tensors
from fedpersonal.methods.base import Client
from fedpersonal.methods.exchange import ExchangeMethod
from fedpersonal.settings import Count


class Nearest(ExchangeMethod):
    """Nearest neighbours among a user's own rows, by Euclidean distance. It is a floor."""

    reads_tokens: ClassVar[bool | None] = False
    is_floor: ClassVar[bool] = True
    rounds_per_user: ClassVar[float] = 0.05
    tuned: ClassVar[tuple[str, ...]] = ("neighbours",)

    neighbours: Count = 1
    """How many of the nearest rows vote or, for a quantity, are averaged."""

    @property
    def architecture(self) -> dict[str, Any]:
        return {"name": "nearest", "neighbours": self.neighbours}

    def personalize(self, client: Client) -> Iterator[Tensors]:
        rows = client.rows.all
        yield {
            "keys": rows.inputs.flatten(1)[:, : client.schema.dense_width].float(),
            "answers": rows.targets,
        }
