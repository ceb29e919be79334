"""privacy.json: what all the runs of one folder have released, which no later run takes back."""

import json
import math
from pathlib import Path
from typing import Self

from pydantic import BaseModel, ValidationError

from fedpersonal.errors import BadInputError
from fedpersonal.privacy.accountant import Mechanism, epsilon_of
from fedpersonal.privacy.settings import PrivacySettings, Unit
from fedpersonal.settings import Count, NonNegative, Positive
from fedpersonal.storage import check_format, replace_file

LEDGER = "privacy.json"
# A total is stated at this delta, whatever each run had.
TOTAL_DELTA = 1e-5


class Charge(BaseModel):
    what: str
    noise_multiplier: Positive
    sampling_rate: Positive = 1.0
    steps: Count = 1
    delta: NonNegative = 0.0


class Spending(BaseModel):
    """Of one run. One without a `unit` had no privacy. `latest` names a site's last answer."""

    unit: Unit | None
    releases: list[Charge] = []
    latest: str | None = None

    @classmethod
    def whole(cls, privacy: PrivacySettings) -> Self:
        """Of a run that has not ended."""
        if not privacy.epsilon:
            return cls(unit=None)
        charge = Charge(what="the whole budget", noise_multiplier=privacy.whole_noise)
        return cls(unit=privacy.unit, releases=[charge])

    def add(self, new: Charge) -> None:
        kind = {"what", "noise_multiplier", "sampling_rate"}
        for old in self.releases:
            if old.model_dump(include=kind) == new.model_dump(include=kind):
                old.steps, old.delta = old.steps + new.steps, old.delta + new.delta
                return
        self.releases.append(new)


class Ledger(BaseModel):
    format: int = 1
    runs: dict[str, Spending] = {}

    @classmethod
    def read(cls, folder: Path) -> Self:
        if not (path := folder / LEDGER).exists():
            return cls()
        try:
            keys = dict(json.loads(path.read_bytes()))
            check_format(keys, path)
            return cls.model_validate(keys)
        except BadInputError:
            raise
        except (OSError, ValueError, TypeError) as error:
            cause = error.errors()[0]["msg"] if isinstance(error, ValidationError) else error
            raise BadInputError(
                f"{path} is damaged ({cause}), so it is unknown what earlier runs have spent; "
                "restore it"
            ) from None

    def write(self, folder: Path) -> None:
        replace_file(folder / LEDGER, self.model_dump_json(indent=1) + "\n")

    def epsilon(self, unit: Unit, delta: float = TOTAL_DELTA) -> float:
        """Of all runs together. It is infinite if one of them does not protect this `unit`."""
        mechanisms = []
        for run in self.runs.values():
            if run.unit is None or (run.releases and (run.unit, unit) == ("row", "user")):
                return math.inf
            # Another row changes its user's part, which is like taking one out and adding one.
            sensitivity = 1 + (run.unit != unit)
            for each in run.releases:
                rate = each.sampling_rate if run.unit == unit else 1.0
                mechanisms.append(Mechanism(each.noise_multiplier / sensitivity, rate, each.steps))
                delta -= each.delta * sensitivity
        return epsilon_of(mechanisms, delta) if delta > 0 else math.inf
