"""What follows a trial's rounds: any exchange, every user's test score, and the saved models.

Users go through these in batches. Where a model follows from the chosen round's, a resumed trial
simply starts over. An exchange has checkpoints between batches, so it repeats at most one.
"""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

from pydantic import TypeAdapter

from fedpersonal import protocol
from fedpersonal.config.experiment import Population
from fedpersonal.core.tensors import (
    Tensors,
    check_like,
    packed_bytes,
    tensor_bytes,
    under_prefix,
    with_prefix,
)
from fedpersonal.errors import UNDEFINED, all_failed
from fedpersonal.experiments.ledger import Ledger
from fedpersonal.experiments.rounds import AFRESH, Rounds
from fedpersonal.methods.exchange import UNREFITTED, Call
from fedpersonal.models.factory import personal_network, personal_weights, saved_arguments
from fedpersonal.records import MODELS, USER_COLUMNS, RoundRecord, Sharing
from fedpersonal.schema import Role
from fedpersonal.storage import load_tensors, model_file, save_tensors, write_table
from fedpersonal.strategies.directory import in_batches
from fedpersonal.strategies.federation import Progress
from fedpersonal.strategies.validation import failures

ROLES: dict[Population, Role] = {"unseen": Role.UNSEEN, "seen": Role.TRAINING}
POPULATIONS = {role: population for population, role in ROLES.items()}

# Of one request: few enough to keep the progress bar moving and exports small.
USERS_AT_ONCE, EXPORTED_BYTES = 100, 2**27
# A checkpoint grows with the users who are done, so of thousands not every batch gets one.
MAX_CHECKPOINTS = 50
_CHECKPOINT_SUFFIX = ".users.safetensors"


@dataclass
class Findings:
    """`validation` has each user's rows and score. The last two give a reason for each user."""

    rows: list[dict[str, Any]] = field(default_factory=list)
    validation: dict[str, tuple[int, float]] = field(default_factory=dict)
    unscored: dict[str, str] = field(default_factory=dict)
    unsaved: dict[str, str] = field(default_factory=dict)


@dataclass
class _Checkpoint:
    done: list[str]
    progress: Progress
    findings: Findings


_CHECKPOINT = TypeAdapter(_Checkpoint)


class Evaluation:
    def __init__(self, rounds: Rounds, folder: Path, candidate: bool = False) -> None:
        self._candidate = {"candidate": rounds.trial.number} if candidate else {}
        if not rounds.trial.rounds:  # or its validation would be of every round but the chosen one
            rounds.federation.options |= self._candidate
        self.rounds, self._strategy, self._federation = rounds, rounds.strategy, rounds.federation
        self._method, self._settings = rounds.trial.method, rounds.trial.settings
        self.models = folder / MODELS / rounds.trial.name
        self.epochs = self._method.validation_epochs(self._settings.evaluation.epochs)
        self.findings = Findings()
        self.sharing: Sharing | None = None
        self.last_line: RoundRecord | None = None
        self._files = folder / "sharing" / rounds.trial.name
        self._checkpoint = rounds.checkpoint.with_suffix(_CHECKPOINT_SUFFIX)
        self._saved = load_tensors(self._checkpoint, AFRESH) if self._checkpoint.exists() else None
        self._done: list[str] = []
        self.resumes = self._saved is not None

    def run(self) -> Iterator[dict[Role, float]]:
        """Fills `findings` and `models`, and yields the further share of each role that is done.

        The first is of all that needs no work, once the method has prepared.
        """
        directory, exchanges = self._federation.directory, not self._method.by_epochs
        wanted = [*self._settings.evaluation.populations, *self._settings.save_personal_models]
        # A real node keeps a model for every user of its own.
        roles = {role for role in Role if directory.keeps_models or POPULATIONS.get(role) in wanted}
        validating = Role.VALIDATION if directory.users[Role.VALIDATION] else Role.TRAINING
        if exchanges:  # its models did not exist when the rounds were validated
            roles.add(validating)
        started = time.monotonic()
        try:
            self._begin(resume=True)
            done = set(self._done)
            waiting = {
                role: [user for user in directory.users[role] if user not in done]
                for role in reversed(Role)
                if role in roles
            }
            sizes = {role: len(users) or 1 for role, users in directory.users.items()}
            yield {role: 1 - len(waiting.get(role, ())) / sizes[role] for role in Role}
            batches = [(role, batch) for role in waiting for batch in self._batches(waiting[role])]
            for number, (role, batch) in enumerate(batches, 1):
                self._serve(role, batch, validates=exchanges and role is validating)
                self._done += batch
                due = (number - 1) % (len(batches) // MAX_CHECKPOINTS + 1) == 0
                if exchanges and (due or number == len(batches)):
                    self._save()
                yield {role: len(batch) / sizes[role]}
        finally:
            if exchanges:
                self._write_records()
        if exchanges:
            self._conclude(time.monotonic() - started)

    def make_models(self, users: list[str]) -> Iterator[tuple[str, Tensors]]:
        """These users' models, without the others' work. Those that are missing are `unsaved`."""
        self._begin(resume=False)
        for batch in self._batches(users):
            yield from self._export(self._strategy.make_models(batch, self._shared))
            self._forget(batch)
        self.findings.unsaved |= self._failures()

    def make_candidates(self, users: Sequence[str]) -> None:
        """Has the nodes keep these users' models and validation outputs, unless they do."""
        federation, keep = self._federation, max(self.epochs, default=0)
        self._begin(resume=False)
        held = federation.call(protocol.HELD, list(map(Call, users)))
        for batch in self._batches([u for u, own in zip(users, held, strict=True) if own.note]):
            self._strategy.make_models(batch, self._shared)
            if self._method.by_epochs:
                validated = [Call(user) for user in batch if federation.info(user).validation_rows]
                federation.call(
                    protocol.EVALUATE, validated, self._shared, epochs=[keep], validating=True
                )
                found = self._strategy.evaluate(batch, self._shared, [], keep)
                self.findings.unsaved |= failures(found)
        self.findings.unsaved |= self._failures()

    def learned(self) -> Tensors:
        """All that the trial has learned for everyone, for `adopt` on another machine."""
        self._begin(resume=False)
        parts = with_prefix("chosen:", self.rounds.chosen)
        parts |= with_prefix("frozen:", self._federation.frozen.tensors)
        return parts | with_prefix("prepared:", {} if self._method.by_epochs else self._shared)

    def adopt(self, learned: Tensors, chosen_round: int) -> None:
        """Writes checkpoints and the shared model, and scores the candidates that nodes hold."""
        chosen, frozen = under_prefix("chosen:", learned), under_prefix("frozen:", learned)
        self.rounds.adopt(chosen, chosen_round, frozen)
        if not self._method.by_epochs:
            self._saved = under_prefix("prepared:", learned), {}
        self._begin(resume=False)
        if self._shared:
            self.save_model(self.models, None, self.shared)
        if not self._method.by_epochs:
            self._save()
        for role in map(ROLES.__getitem__, self._settings.evaluation.populations):
            for batch in in_batches(self._federation.directory.users[role], USERS_AT_ONCE):
                self._score(role, batch, self._scored_epochs, None)

    @property
    def _scored_epochs(self) -> list[int]:
        return sorted({*self._settings.evaluation.epochs, *self.epochs}) if self.epochs else [0]

    @property
    def shared(self) -> Tensors:
        """What every user's model starts from."""
        if not hasattr(self, "_shared"):
            self._begin(resume=False)
        return {n: t for n, t in self._shared.items() if not n.startswith(UNREFITTED)}

    @property
    def arguments(self) -> dict[str, Any] | None:
        """How a user's model is built."""
        return saved_arguments(self.rounds.arguments, self._method.architecture, personal=True)

    def common_tensors(self) -> Tensors:
        """All of a user's model, frozen tensors included, before any of it is the user's own."""
        network = self.rounds.network.with_frozen(self._federation.frozen.tensors)
        whole = personal_network(network, self._federation.schema, self._method.architecture)
        return whole.frozen | personal_weights(whole, self.shared, {})

    def save_model(
        self, folder: Path, user: str | None, weights: Tensors, frozen_folder: Path | None = None
    ) -> None:
        """Without a user, the shared model."""
        method, personal = self._method, user is not None
        notes = {
            "network": saved_arguments(self.rounds.arguments, method.architecture, personal),
            "architecture": method.architecture if personal else {},
            "schema": self._federation.schema.as_json(),
            "method": method.model_dump(),
            "round": self.rounds.chosen_round,
            "user": user,
            "epochs": max(self.epochs, default=None) if personal else 0,
        }
        self.rounds.save(folder / model_file(user), weights, notes, frozen_folder)

    def _begin(self, resume: bool) -> None:
        rounds, federation = self.rounds, self._federation
        federation.options["round"], federation.progress = rounds.chosen_round, Progress()
        federation.options |= self._candidate
        if self._method.by_epochs:
            self._shared, self.findings.validation = rounds.chosen, rounds.validation
            if resume:
                self.save_model(self.models, None, self._shared)
            return
        if self._method.shares_samples:
            federation.on_fetch = Ledger(self._files / "ledger.csv").add
        if self._saved:
            stored, notes = self._saved
            self._shared = {n: t for n, t in stored.items() if n not in federation.frozen.tensors}
            if resume:
                saved = _CHECKPOINT.validate_python(notes)
                self._done, self.findings = saved.done, saved.findings
                federation.progress = saved.progress
            return
        first = rounds.chosen
        if rounds.predecessor and not self._method.uses_network:  # it has prepared for both
            earlier = self._checkpoint.with_name(rounds.predecessor.name + _CHECKPOINT_SUFFIX)
            self._shared = self._strategy.prepare(
                load_tensors(earlier, "run in a new folder")[0], of_earlier=True
            )
        else:
            self._shared = self._strategy.prepare(first)
        # Only where something was trained for all.
        if self._shared and (rounds.trial.rounds or self._shared is not first):
            self.save_model(self.models, None, self.shared)
        self._save()

    def _batches(self, users: list[str]) -> list[list[str]]:
        if not self._method.by_epochs:
            return self._strategy.batches(users)
        # A real node takes seconds for each message, whatever it holds.
        directory = self._federation.directory
        return in_batches(
            users, USERS_AT_ONCE * (directory.interchangeable or len(directory.nodes))
        )

    def _serve(self, role: Role, batch: list[str], validates: bool) -> None:
        federation, population = self._federation, POPULATIONS.get(role)
        users = self._strategy.make_models(batch, self._shared)
        # A validation user's held-out rows are its validation rows.
        scored = population in self._settings.evaluation.populations
        scored |= validates and role is Role.VALIDATION
        scored &= self._strategy.sees_scores
        keep = max(self.epochs, default=None)
        if scored or (keep is not None and (federation.directory.keeps_models or self._candidate)):
            self._score(role, users, self._scored_epochs if scored else [], keep)
        for user in users if validates and role is Role.TRAINING else ():
            if (score := federation.record(user).validation) is not None:
                self.findings.validation[user] = federation.info(user).validation_rows, score
        if population in self._settings.save_personal_models:
            for user, weights in self._export(users):
                self.save_model(self.models / str(population), user, weights)
        self._forget(users)

    def _score(self, role: Role, users: list[str], epochs: list[int], keep: int | None) -> None:
        trial, first = self.rounds.trial, self._federation.metrics[0].name
        for user, result in self._strategy.evaluate(users, self._shared, epochs, keep).items():
            if result.error or (epochs and result.note):
                self.findings.unscored[user] = result.error or result.note
            elif any(first not in scores for scores in result.scores.values()):
                self.findings.unscored[user] = f"`{first}` {UNDEFINED}"
            for count, scores in sorted(result.scores.items()):
                if role is Role.VALIDATION and first in scores:
                    self.findings.validation[user] = result.examples, scores[first]
                for metric in scores.items() if role in POPULATIONS else ():
                    where = user, POPULATIONS[role], count if self.epochs else None, result.examples
                    values = trial.method.label, trial.seed, *where, *metric
                    self.findings.rows.append(dict(zip(USER_COLUMNS, values, strict=True)))

    def _export(self, users: list[str]) -> Iterator[tuple[str, Tensors]]:
        """In the batches in which they were scored, where that fits, so that they round alike."""
        wanted, parts = set(users), [users]
        if self._method.by_epochs:
            most, parts = max(EXPORTED_BYTES // max(tensor_bytes(self._shared), 1), 1), []
            directory = self._federation.directory
            roles = {directory.info(user).role for user in users}
            for everyone in (directory.users[role] for role in Role if role in roles):
                for batch in in_batches(everyone, USERS_AT_ONCE):
                    needed = [user for user in batch if user in wanted]
                    parts += [batch] if needed and len(batch) <= most else in_batches(needed, most)
        # A model with an architecture of its own holds the user's data, and so has any shapes.
        like = {
            name: self._shared[name] for name in self._shared.keys() & self.rounds.network.names
        }
        check = None if self._method.architecture else partial(check_like, expected=like)
        for part in parts:
            calls = [Call(user, None, packed_bytes(like), check) for user in part]
            epochs = [max(self.epochs, default=0)]
            results = self._federation.call(protocol.EXPORT, calls, self._shared, epochs=epochs)
            for user, result in zip(part, results, strict=True):
                if user in wanted and result.error:
                    self.findings.unsaved[user] = result.error
                elif user in wanted:
                    yield user, result.tensors

    def _forget(self, users: list[str]) -> None:
        """Or a simulation's memory would grow with its users."""
        if not (
            self._method.by_epochs or self._federation.directory.keeps_models or self._candidate
        ):
            self._federation.call(protocol.FORGET, list(map(Call, users)))

    def _failures(self) -> dict[str, str]:
        return {u: own.error for u, own in self._federation.progress.accounts.items() if own.error}

    def _save(self) -> None:
        state = _Checkpoint(self._done, self._federation.progress, self.findings)
        save_tensors(self._checkpoint, self._shared, _CHECKPOINT.dump_python(state, mode="json"))
        self._write_records()

    def _write_records(self) -> None:
        rows = [
            [user, r.received, r.auc, r.validation, "; ".join(filter(None, [*r.notes, r.error]))]
            for user, r in sorted(self._federation.progress.accounts.items())
        ]
        columns = ["user", "received", "auc", "validation", "note"]
        write_table(self._files / "users.csv", columns, rows)

    def _conclude(self, seconds: float) -> None:
        trial, progress, failed = self.rounds.trial, self._federation.progress, self._failures()
        records = progress.accounts.values()
        if len(failed) == len(records):
            self._checkpoint.unlink()  # so that a resumed run tries them again
            raise all_failed(trial.method.label, failed)
        self.findings.unscored |= failed
        # The order in which users were served follows the layout.
        unseen = POPULATIONS[Role.UNSEEN]
        self.findings.rows.sort(key=lambda row: (row["population"] != unseen, row["user"]))
        aucs = [record.auc for record in records if record.auc is not None]
        noted = sum(bool(record.notes) for record in records)
        self.sharing = Sharing(
            samples=progress.samples, auc=fmean(aucs) if aucs else None, noted=noted
        )
        # Where nothing is shared, the messages hold only what an experiment measures.
        sends = self._method.uses_network or self._method.shares_samples or progress.sums > 0
        validation = [score for _, score in self.findings.validation.values()]
        self.last_line = RoundRecord(
            method=trial.method.label,
            seed=trial.seed,
            sweep=trial.point,
            round=trial.rounds,
            personal=True,
            validation=fmean(validation) if validation else None,
            users=len(records) - len(failed),
            bytes_down=progress.sent_bytes * sends,
            bytes_up=progress.received_bytes * sends,
            message_bytes_down=progress.sent_bytes,
            message_bytes_up=progress.received_bytes,
            seconds=round(seconds, 5),
            failed=failed,
        )
