"""What follows any rounds of AdvPL or a baseline: sharing, training, scoring, and the ledger.

Users go through these in batches. A checkpoint follows each, when no node holds anything that a
later batch needs, so a resumed trial repeats at most one batch.
"""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from pydantic import TypeAdapter

from fedpersonal.config.registry import METHODS
from fedpersonal.core.learner import Tensors
from fedpersonal.errors import all_failed
from fedpersonal.experiments.ledger import Ledger
from fedpersonal.experiments.scoring import POPULATIONS, Findings, Scoring
from fedpersonal.experiments.training import AFRESH, Training, schedule_of, trial_name
from fedpersonal.records import RoundRecord, Sharing
from fedpersonal.schema import Role
from fedpersonal.storage import load_tensors, save_tensors, write_table
from fedpersonal.strategies.personal import PersonalStrategy, Progress

# A checkpoint grows with the users who are done, so of thousands not every batch gets one.
MAX_CHECKPOINTS = 50


@dataclass
class _Checkpoint:
    done: list[str]
    progress: Progress
    findings: Findings


_CHECKPOINT = TypeAdapter(_Checkpoint)


class PersonalScoring(Scoring):
    def __init__(self, training: Training, folder: Path) -> None:
        super().__init__(training, folder)
        trial, self._started = training.trial, time.monotonic()
        self._files = folder / "sharing" / trial_name(trial)
        self._checkpoint = training.checkpoint.with_suffix(".users.safetensors")
        self._done: list[str] = []
        self._strategy: PersonalStrategy[Any] = METHODS[trial.method.name].load("strategies")(
            **schedule_of(trial, training.run_id), **trial.method.model_dump()
        )

    def _begin(self, resume: bool) -> None:
        training, strategy = self.training, self._strategy
        shared = None
        if self._checkpoint.exists():
            shared, notes = load_tensors(self._checkpoint, AFRESH)
            if resume:
                saved = _CHECKPOINT.validate_python(notes)
                self._done, strategy.progress, self.findings = (
                    saved.done,
                    saved.progress,
                    saved.findings,
                )
        if strategy.settings.shares_samples:
            strategy.on_fetch = Ledger(self._files / "ledger.csv").add
        strategy.begin(training.reception, training.chosen, training.timeout, training.chosen_round)
        if shared is not None:
            strategy.shared = shared
            return
        strategy.prepare()
        # Only where something was trained for all.
        if strategy.shared and (training.trial.rounds or strategy.shared is not training.chosen):
            self.save_model(self.models, None, strategy.shared)
        self._save()

    def run(self) -> Iterator[float]:
        roster, strategy = self.training.roster, self._strategy
        validating = Role.VALIDATION if roster.users[Role.VALIDATION] else Role.TRAINING
        roles = [role for role in reversed(Role) if role in (validating, *self.roles())]
        total = sum(len(roster.users[role]) for role in roles)
        try:
            self._begin(resume=True)
            done = set(self._done)
            yield len(done) / total
            batches = [
                (role, batch)
                for role in roles
                for batch in strategy.batches([u for u in roster.users[role] if u not in done])
            ]
            for number, (role, batch) in enumerate(batches):
                self._serve(role, batch, validates=role is validating)
                self._done += batch
                if number % (len(batches) // MAX_CHECKPOINTS + 1) == 0:
                    self._save()
                yield len(batch) / total
            self._save()
        finally:
            self._write_accounts()
        self._conclude()

    def _serve(self, role: Role, batch: list[str], validates: bool) -> None:
        strategy, findings = self._strategy, self.findings
        users = strategy.train(batch)
        # A validation user's held-out rows are its validation rows.
        tested = self.is_scored(role) or role is Role.VALIDATION
        for user, receipt in zip(users, strategy.test(users) if tested else (), strict=tested):
            if receipt.score is None:
                findings.unscored[user] = receipt.error or receipt.note
            elif role is Role.VALIDATION:
                findings.validation[user] = receipt.examples, receipt.score
            else:
                self.add_row(role, user, None, receipt.examples, receipt.score)
        for user in users if validates and role is Role.TRAINING else ():
            if (score := strategy.accounts[user].validation) is not None:
                findings.validation[user] = strategy.roster.about(user).validation_rows, score
        for user, weights in self._exported(users) if self.is_saved(role) else ():
            self.save_model(self.models / POPULATIONS[role], user, weights)
        strategy.forget(users)

    def make_models(self, users: list[str]) -> Iterator[tuple[str, Tensors]]:
        self._begin(resume=False)
        for batch in self._strategy.batches(users):
            yield from self._exported(self._strategy.train(batch))
            self._strategy.forget(batch)
        self.findings.unsaved |= self._failures()

    def _exported(self, users: list[str]) -> Iterator[tuple[str, Tensors]]:
        for user, (receipt, weights) in zip(users, self._strategy.export(users), strict=True):
            if receipt.error:
                self.findings.unsaved[user] = receipt.error
            else:
                yield user, weights

    def _failures(self) -> dict[str, str]:
        return {user: own.error for user, own in self._strategy.accounts.items() if own.error}

    def _save(self) -> None:
        state = _Checkpoint(self._done, self._strategy.progress, self.findings)
        notes = _CHECKPOINT.dump_python(state, mode="json")
        save_tensors(self._checkpoint, self._strategy.shared, notes)
        self._write_accounts()

    def _conclude(self) -> None:
        trial, progress, failed = self.training.trial, self._strategy.progress, self._failures()
        accounts = progress.accounts.values()
        if len(failed) == len(accounts):
            self._checkpoint.unlink()  # so that a resumed run tries them again
            raise all_failed(trial.method.label, failed)
        self.findings.unscored |= failed
        aucs = [account.auc for account in accounts if account.auc is not None]
        self.sharing = Sharing(
            samples=progress.samples,
            auc=fmean(aucs) if aucs else None,
            noted=sum(bool(account.notes) for account in accounts),
        )
        validation = [score for _, score in self.findings.validation.values()]
        self.last_line = RoundRecord(
            method=trial.method.label,
            seed=trial.seed,
            sweep=trial.point,
            round=trial.rounds,
            personal=True,
            validation=fmean(validation) if validation else None,
            users=len(accounts) - len(failed),
            bytes_down=progress.sent_bytes,
            bytes_up=progress.received_bytes,
            message_bytes_down=progress.sent_bytes,
            message_bytes_up=progress.received_bytes,
            seconds=round(time.monotonic() - self._started, 5),
            failed=failed,
        )

    def _write_accounts(self) -> None:
        rows = [
            [user, a.received, a.auc, a.validation, "; ".join(filter(None, [*a.notes, a.error]))]
            for user, a in sorted(self._strategy.accounts.items())
        ]
        write_table(
            self._files / "users.csv", ["user", "received", "auc", "validation", "note"], rows
        )
