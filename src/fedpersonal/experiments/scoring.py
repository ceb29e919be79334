"""What follows a trial's rounds: every user's test score, and the models that are kept."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fedpersonal import protocol
from fedpersonal.config.experiment import Population
from fedpersonal.core.learner import Tensors
from fedpersonal.experiments.training import Training, trial_name
from fedpersonal.records import MODELS, USER_COLUMNS, RoundRecord, Sharing
from fedpersonal.schema import Role
from fedpersonal.storage import model_file, save_tensors
from fedpersonal.strategies.roster import in_batches

ROLES: dict[Population, Role] = {"unseen": Role.UNSEEN, "seen": Role.TRAINING}
POPULATIONS = {role: population for population, role in ROLES.items()}

# Of one exchange: few enough to keep the progress bar moving and exports small.
USERS_AT_ONCE, EXPORTED_BYTES = 100, 2**27


@dataclass
class Findings:
    """`validation` has each user's rows and score. The last two give a reason for each user."""

    rows: list[dict[str, Any]] = field(default_factory=list)
    validation: dict[str, tuple[int, float]] = field(default_factory=dict)
    unscored: dict[str, str] = field(default_factory=dict)
    unsaved: dict[str, str] = field(default_factory=dict)


class Scoring(ABC):
    def __init__(self, training: Training, folder: Path) -> None:
        self.training, self.settings = training, training.trial.settings
        self.models = folder / MODELS / trial_name(training.trial)
        self.findings = Findings()
        self.sharing: Sharing | None = None
        self.last_line: RoundRecord | None = None
        self.saved_epochs = max(
            training.trial.method.judged_epochs(self.settings.evaluation.epochs), default=None
        )

    @abstractmethod
    def run(self) -> Iterator[float]:
        """Fills `findings` and `models`, and yields each further share of the work that is done."""

    @abstractmethod
    def make_models(self, users: list[str]) -> Iterator[tuple[str, Tensors]]:
        """These users' models, without the others' work. Those that are missing are `unsaved`."""

    def roles(self) -> list[Role]:
        """Those that are scored or saved. A real node keeps a model for every user of its own."""
        wanted = [*self.settings.evaluation.populations, *self.settings.save_personal_models]
        everyone = self.training.roster.keeps_models
        return [role for role in reversed(Role) if everyone or POPULATIONS.get(role) in wanted]

    def is_scored(self, role: Role) -> bool:
        return POPULATIONS.get(role) in self.settings.evaluation.populations

    def is_saved(self, role: Role) -> bool:
        return POPULATIONS.get(role) in self.settings.save_personal_models

    def add_row(self, role: Role, user: str, epochs: int | None, rows: int, value: float) -> None:
        trial, metric = self.training.trial, self.training.roster.schema.task.metric
        values = (
            trial.method.label,
            trial.seed,
            user,
            POPULATIONS[role],
            epochs,
            rows,
            metric,
            value,
        )
        self.findings.rows.append(dict(zip(USER_COLUMNS, values, strict=True)))

    def save_model(self, folder: Path, user: str | None, weights: Tensors) -> None:
        """Without a user, the shared model."""
        save_tensors(folder / model_file(user), weights, self.notes(user))

    def notes(self, user: str | None) -> dict[str, Any]:
        training, method = self.training, self.training.trial.method
        shared = method.own_network or training.network
        return {
            "network": shared if user is None else method.personal_network(shared),
            "schema": training.roster.schema.as_json(),
            "method": method.model_dump(),
            "round": training.chosen_round,
            "user": user,
            "epochs": 0 if user is None else self.saved_epochs,
        }


class RoundsScoring(Scoring):
    """Each user's model follows from the chosen round's, so a resumed trial simply starts over."""

    def run(self) -> Iterator[float]:
        training, roster = self.training, self.training.roster
        self.findings.validation = training.validation
        self.save_model(self.models, None, training.chosen)
        total = sum(len(roster.users[role]) for role in self.roles())
        # A real node takes seconds for each message, whatever it holds.
        size = USERS_AT_ONCE * (1 if roster.interchangeable else len(roster.nodes))
        for role in self.roles():
            for users in in_batches(roster.users[role], size):
                self._score(role, users)
                for user, weights in self.make_models(users) if self.is_saved(role) else ():
                    self.save_model(self.models / POPULATIONS[role], user, weights)
                yield len(users) / total

    def _score(self, role: Role, users: list[str]) -> None:
        wanted = {*self.settings.evaluation.epochs, *self.training.judged_epochs}
        epochs = sorted(wanted) if self.is_scored(role) else []
        if epochs or self.training.roster.keeps_models:
            report, _ = self._ask(protocol.EVALUATE, users, epochs=epochs, keep=self.saved_epochs)
            left_out = report.failed | (report.skipped if epochs else {})
            self.findings.unscored |= dict(sorted(left_out.items()))
            for user, score in sorted(report.scored.items()):
                for count, value in sorted(score.by_epochs.items()):
                    self.add_row(role, user, count, score.examples, value)

    def make_models(self, users: list[str]) -> Iterator[tuple[str, Tensors]]:
        """In the batches in which they were scored, where that fits, so that they round alike."""
        wanted, everyone = set(users), self.training.roster.users.values()
        fitting = max(EXPORTED_BYTES // protocol.tensor_bytes(self.training.chosen), 1)
        for batch in (part for own in everyone for part in in_batches(own, USERS_AT_ONCE)):
            needed = [user for user in batch if user in wanted]
            for part in (
                [batch] if needed and len(batch) <= fitting else in_batches(needed, fitting)
            ):
                report, models = self._ask(protocol.EXPORT, part, epochs=[self.saved_epochs])
                self.findings.unsaved |= {u: why for u, why in report.failed.items() if u in wanted}
                yield from ((user, model) for user, model in models.items() if user in wanted)

    def _ask(
        self, message_type: str, users: list[str], **keys: Any
    ) -> tuple[protocol.Report, dict[str, Tensors]]:
        training = self.training
        return training.strategy.ask(
            message_type, training.chosen_round, users, training.chosen, training.timeout, **keys
        )
