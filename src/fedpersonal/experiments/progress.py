"""The phases of a trial, for the progress bar and the time left."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from fedpersonal.config.experiment import Trial
from fedpersonal.experiments.evaluation import ROLES
from fedpersonal.experiments.terminal import Advance
from fedpersonal.methods.exchange import ExchangeMethod
from fedpersonal.schema import Role

FIRST_ROUND, ROUND, VALIDATED_ROUND, PREPARING = "first round", "round", "validated", "preparing"
# For the progress bar, where only the nodes know how many users there are.
GUESSED_USERS = 100
# Of a step that may turn out to be empty.
MIN_WORK = 0.01


class Step(NamedTuple):
    """Work that goes at one pace: a phase of the trials of one method at one size."""

    method: str
    size: str
    phase: str

    @classmethod
    def of(cls, trial: Trial, phase: str) -> "Step":
        # Rates and shares, which are the swept floats, hardly change what a trial costs.
        size = [value for value in trial.point.values() if not isinstance(value, float)]
        return cls(trial.method.label, repr(size), phase)


def phase_of_round(trial: Trial, server_round: int) -> str:
    if server_round <= 1:
        return FIRST_ROUND
    return VALIDATED_ROUND if trial.validates(server_round) else ROUND


def planned_work(trial: Trial) -> dict[str, float]:
    """By phase, in rounds. A role stands for the scoring of its users, of which this is a guess."""
    settings, method = trial.settings, trial.method
    work = defaultdict[str, float](float, {PREPARING: MIN_WORK})
    for server_round in trial.round_numbers:
        work[phase_of_round(trial, server_round)] += 1
    counts = settings.dataset.user_counts or {Role.TRAINING: GUESSED_USERS}
    roles = {ROLES[population] for population in settings.evaluation.populations}
    per_user = 1 / settings.users_per_round
    if isinstance(method, ExchangeMethod):
        roles.add(Role.VALIDATION if counts.get(Role.VALIDATION) else Role.TRAINING)
        per_user = method.rounds_per_user
    scoring = {role: counts.get(role, 0) * per_user * (role in roles) for role in Role}
    return work | {role: max(own, MIN_WORK) for role, own in scoring.items()}


class TrialProgress:
    def __init__(self, trial: Trial, title: str, advance: Advance) -> None:
        self._trial, self._title, self._advance = trial, title, advance
        self._planned = planned_work(trial)
        self._left = dict(self._planned)

    def _step(self, phase: str, work: float, doing: str, timed: bool = True) -> None:
        self._left[phase] -= work
        self._advance(work, self._title + doing, Step.of(self._trial, phase), timed)

    def resume(self, rounds: int) -> None:
        phases = Counter(phase_of_round(self._trial, done + 1) for done in range(rounds))
        for phase, count in phases.items():
            self._step(phase, count, "", timed=False)

    def round_done(self, server_round: int) -> None:
        doing = f": round {server_round}/{self._trial.rounds}" if server_round else ""
        self._step(phase_of_round(self._trial, server_round), 1, doing)

    def follow(self, batches: Iterable[Mapping[Role, float]], resumed: bool) -> None:
        """Each batch has the share of each role's users that it scored."""
        doing = f": {'scoring' if self._trial.method.by_epochs else 'training'} users"
        self._advance(0, self._title + doing)
        for batch, shares in enumerate(batches):
            timed = batch > 0 or not resumed
            if not batch:
                self._step(PREPARING, self._planned[PREPARING], doing, timed)
            for role, share in shares.items():
                self._step(role, share * self._planned[role], doing, timed)

    def end(self) -> None:
        """What a failed trial has not done is no longer to come."""
        for phase, work in list(self._left.items()):
            self._step(phase, work, "", timed=False)
