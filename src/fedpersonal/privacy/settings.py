"""The `privacy` section of an experiment."""

import math
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from fedpersonal.errors import BadInputError
from fedpersonal.privacy.accountant import calibrate
from fedpersonal.settings import Natural, Positive, Settings

Unit = Literal["user", "row"]


class PrivacySettings(Settings):
    """Differential privacy for all that a run publishes. See docs/privacy.md."""

    epsilon: Annotated[float, Field(ge=0.01, le=100)] | None = None
    """The budget of the whole run, all its methods and seeds together. By default there is no
    noise and no guarantee."""
    delta: Annotated[float, Field(ge=1e-10, le=0.01)] | None = None
    """The chance that the bound of `epsilon` fails; 1e-5 by default."""
    unit: Unit | None = None
    """What is protected: all that a `user` has, which is the default, or any one `row`."""
    clip_norm: Positive | None = None
    """The largest norm of one user's update or one row's gradient. By default it adapts, privately,
    to their median."""
    sampling_rate: Annotated[float, Field(gt=0, le=1)] | None = None
    """For `unit: row`, the share of a user's rows in a step of DP-SGD; 0.1 by default."""
    seeded: bool | None = None
    """Whether a simulation draws its noise from the seed, as it does by default. Whoever knows the
    seed can take that noise out again. Real nodes never use a seed."""
    noised_by: Literal["server", "nodes"] | None = None
    """With `nodes`, each node adds the whole noise itself, so the server need not be trusted, and
    every user is in every round. Sites always do, and so does `unit: row`."""
    schema_share: Annotated[float, Field(ge=0, le=0.9)] | None = None
    """The share of the budget for selecting what `dataset.declared` lacks. `fit` and `host` size it
    by the numbers of users and columns."""
    secure_sums: bool = False
    """Whether the server learns only the sum over nodes. With an `epsilon`, each node then adds a
    share of the noise."""
    threshold: Annotated[int, Field(ge=2)] | None = None
    """A secure sum is abandoned when fewer nodes than this are left. By default it is two thirds
    of those that take part, and at least two more than the `colluders`."""
    colluders: Natural | None = None
    """How many nodes may tell the server their part of a secure sum, noise included; 0 by default.
    The others add enough noise without them."""

    @model_validator(mode="after")
    def _resolve(self) -> Self:
        usual = {"delta": 1e-5, "unit": "user", "clip_norm": None, "seeded": True}
        usual |= dict.fromkeys(("noised_by", "schema_share"))
        self._only_when(self.epsilon is not None, "`epsilon`", **usual)
        self._only_when(self.unit == "row", "`unit: row`", sampling_rate=0.1)
        self._only_when(self.secure_sums, "`secure_sums`", threshold=None, colluders=0)
        if self.noised_by == "server" and not self.trusts_server:
            cause = "`secure_sums`" if self.secure_sums else "`unit: row`"
            raise ValueError(f"with {cause} the nodes add the noise; remove `noised_by`")
        if self.threshold and self.threshold < (least := (self.colluders or 0) + 2):
            raise ValueError(
                f"`threshold` must be at least {least}, or the `colluders` could take their parts "
                "out of a sum and be left with one node's"
            )
        return self

    @property
    def fewest_nodes(self) -> int:
        """Of any secure sum."""
        return self.threshold or (self.colluders or 0) + 2

    def threshold_for(self, nodes: int) -> int:
        return self.threshold or max(math.ceil(2 * nodes / 3), self.fewest_nodes)

    @property
    def trusts_server(self) -> bool:
        """Whether the server sees sums before their noise."""
        return not (self.secure_sums or self.unit == "row" or self.noised_by == "nodes")

    @property
    def whole_noise(self) -> float:
        """The noise multiplier of a single sum that gets all of the budget."""
        assert self.epsilon and self.delta
        return calibrate(self.epsilon, self.delta, 1, 1)


def refusal(cause: str) -> BadInputError:
    return BadInputError(f"this would not be differentially private: {cause}")
