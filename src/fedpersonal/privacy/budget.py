"""A run's budget: what it releases, with how much noise, and what that costs in all."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

from pydantic import BaseModel

from fedpersonal.core.seeding import derive_seed
from fedpersonal.privacy.accountant import Mechanism, calibrate, enough_noise, epsilon_of
from fedpersonal.privacy.settings import PrivacySettings, Unit, refusal

# Of delta, kept for private selection, which may name something that a single user has.
SELECTION_DELTA = 0.5

# The schema is selected in so many rounds, with this share of that delta.
SCHEMA_ROUNDS, SCHEMA_DELTA = 3, 0.02

Place = Literal["server", "nodes"]


class Release(BaseModel):
    """`steps` noisy sums, of which `begun` have been. All are charged from the start.

    `share` is its part of the budget, and `delta` what a private selection adds to the run's.
    """

    what: str
    noise_multiplier: float
    sampling_rate: float
    steps: int
    delta: float = 0.0
    share: float
    begun: int = 0
    noised_by: Place = "server"
    sampled_by: Place = "server"

    @property
    def mechanism(self) -> Mechanism:
        return Mechanism(self.noise_multiplier, self.sampling_rate, self.steps)

    @property
    def against_server(self) -> Mechanism:
        """A sample hides nothing from the one who drew it."""
        rate = 1.0 if self.sampled_by == "server" else self.sampling_rate
        return self.mechanism._replace(sampling_rate=rate)


class PrivacyRecord(BaseModel):
    """`privacy` in run.json. There is no `epsilon_against_server` where the server is trusted, or
    where it would be absurdly large."""

    format: Literal[1] = 1
    unit: Unit
    epsilon: float = 0.0
    delta: float
    epsilon_against_server: float | None = 0.0
    seeded: bool = False
    simulated: bool = False
    secure_sums: bool = False
    colluders: int | None = None
    releases: list[Release] = []

    @classmethod
    def of(cls, settings: PrivacySettings) -> "PrivacyRecord | None":
        keys = settings.model_dump(include={"unit", "delta", "secure_sums", "colluders"})
        return cls(**keys) if settings.epsilon else None

    @property
    def trusts_server(self) -> bool:
        return any(release.noised_by == "server" for release in self.releases)

    def add(self, release: Release) -> None:
        self.releases.append(release)
        delta = self.delta - sum(each.delta for each in self.releases)
        self.epsilon = epsilon_of((each.mechanism for each in self.releases), delta)
        known = (each.against_server for each in self.releases)
        against = math.inf if self.trusts_server else epsilon_of(known, delta)
        self.epsilon_against_server = against if math.isfinite(against) else None


@dataclass(frozen=True)
class Budget:
    """The whole of a run's, or a `part` of it. `save` must put the record on disk."""

    settings: PrivacySettings
    record: PrivacyRecord
    save: Callable[[], None] = lambda: None
    name: str = ""
    share: float = 1.0
    # Only if every node says so. Without it, nothing is seeded.
    simulated: bool = False

    def part(self, name: str, share: float) -> "Budget":
        return replace(self, name=self._full(name), share=self.share * share)

    @property
    def seeded(self) -> bool:
        return self.simulated and bool(self.settings.seeded)

    def seed(self, seed: int, *keys: int | str) -> int | None:
        """For `Noise`. No two parts get the same, or their noise would cancel in a difference."""
        return derive_seed(seed, "privacy", self.name, *keys) if self.seeded else None

    def plan(
        self,
        what: str,
        share: float = 1.0,
        sampling_rate: float = 1.0,
        steps: int = 1,
        delta_share: float = 0.0,
        noised_by: Place = "server",
        sampled_by: Place = "server",
    ) -> Release:
        """Charges a share of this budget, and returns the noise that it buys.

        A resumed run gets the same release again. A private selection asks for a `delta_share`,
        of all that is kept for selections, and must be planned before any other release.
        """
        record, what, share = self.record, self._full(what), self.share * share
        if earlier := next((each for each in record.releases if each.what == what), None):
            return earlier
        own = SELECTION_DELTA * record.delta * delta_share
        used = own + sum(each.delta for each in record.releases)
        shares = share + sum(each.share for each in record.releases)
        if share <= 0 or max(shares, used / (SELECTION_DELTA * record.delta)) > 1 + 1e-9:
            raise refusal(f"the budget has no room for `{what}`")
        release = Release(
            what=what,
            noise_multiplier=self._noise(share, sampling_rate, steps, record.delta - used),
            sampling_rate=sampling_rate,
            steps=steps,
            delta=own,
            share=share,
            noised_by=noised_by,
            sampled_by=sampled_by,
        )
        record.add(release)
        record.simulated |= self.simulated
        self.save()
        return release

    def spend(self, release: Release, step: int = 1) -> bool:
        """Call it before a step's noisy sum can be seen. Steps count from 1.

        False if the step was begun before, by a run that was cut off: new noise on the same sum
        would be a further release. A seeded step gives the same sum again, which tells nothing new.
        """
        if step > release.steps:
            raise refusal(f"`{release.what}` is paid for {release.steps} steps, and no more")
        if step <= release.begun:
            return self.seeded and self.record.seeded
        release.begun = step
        self.record.seeded |= self.seeded
        if not self.seeded or step == 1:
            self.save()
        return True

    def _noise(self, share: float, rate: float, steps: int, delta: float) -> float:
        """As if the whole budget went to releases like this one, and more if the others cost more.

        Without sampling that is exact, since squared sensitivities over variances add up.
        """
        epsilon = self.settings.epsilon or 0
        if rate == 1:
            noise = calibrate(epsilon, delta, 1, 1) * math.sqrt(steps / share)
        else:
            noise = calibrate(epsilon, delta, rate, math.ceil(steps / share - 1e-6))
        new, spent = Mechanism(noise, rate, steps), [r.mechanism for r in self.record.releases]
        if epsilon_of([*spent, new], delta) <= epsilon:
            return noise
        try:
            return enough_noise(new, spent, epsilon, delta)
        except ValueError as error:
            raise refusal(str(error)) from None

    def _full(self, name: str) -> str:
        return f"{self.name}: {name}" if self.name else name


def charge_schema(budget: Budget) -> Release | None:
    """It is selected before the run's folder exists, so its release follows from the settings."""
    if not (share := budget.settings.schema_share):
        return None
    where: Place = "server" if budget.settings.trusts_server else "nodes"
    release = budget.plan("the schema", share, 1, SCHEMA_ROUNDS, SCHEMA_DELTA, where)
    release.begun = release.steps
    return release


def schema_round(privacy: PrivacySettings, rounds: int) -> tuple[float, float]:
    """The noise multiplier and the delta of histograms that take so many rounds' budget."""
    record = PrivacyRecord.of(privacy)
    release = record and charge_schema(Budget(privacy, record))
    assert release
    return release.noise_multiplier / math.sqrt(rounds), release.delta * rounds / SCHEMA_ROUNDS
