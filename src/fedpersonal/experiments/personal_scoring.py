"""What follows any rounds of AdvPL or a baseline: sharing, training, scoring, and the ledger."""

import time
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean
from typing import Any

from fedpersonal.config.experiment import Population
from fedpersonal.config.personal import NGramSettings, PersonalSettings
from fedpersonal.config.registry import METHODS
from fedpersonal.errors import RunFailedError, all_failed
from fedpersonal.experiments.folder import RunFolder
from fedpersonal.experiments.ledger import Ledger
from fedpersonal.experiments.records import RoundRecord, Sharing
from fedpersonal.experiments.scoring import ROLES, Scoring
from fedpersonal.experiments.storage import save_tensors, write_table
from fedpersonal.experiments.training import Training
from fedpersonal.learning.learner import Tensors
from fedpersonal.schema import Role
from fedpersonal.strategies.personal import PersonalStrategy


class PersonalScoring(Scoring):
    def __init__(self, training: Training, folder: RunFolder, name: str) -> None:
        super().__init__(training)
        self._folder, self._files = folder, folder.path / "sharing" / name
        method = self._method = training.cell.method
        assert isinstance(method, PersonalSettings)
        self._strategy: PersonalStrategy[Any] = METHODS[method.name].load("strategies")(
            seed=training.cell.seed, **method.model_dump()
        )
        self._saved_epochs = None

    def score_users(self) -> Iterator[int]:
        training, strategy, started = self._training, self._strategy, time.monotonic()
        roster, evaluation = training.roster, self._settings.evaluation
        populations = {ROLES[population]: population for population in evaluation.populations}
        validating = Role.VALIDATION if roster.users[Role.VALIDATION] else Role.TRAINING
        roles = {validating, *populations, *map(ROLES.get, self._settings.save_personal_models)}
        validation = []
        strategy.on_fetch = Ledger(self._files / "ledger.csv").add
        try:
            strategy.begin(
                training.grid, roster, training.config, training.chosen, training.timeout
            )
            for role in filter(roles.__contains__, reversed(Role)):
                for users in strategy.personalize(roster.users[role]):
                    self._write_accounts()
                    if role in populations:
                        self._test(populations[role], users)
                    if role is validating is Role.VALIDATION:
                        validation += [receipt.score for receipt in strategy.test(users)]
                    elif role is validating:
                        validation += [strategy.accounts[user].validation for user in users]
                    yield len(users)
        finally:
            self._write_accounts()
        self._log([score for score in validation if score is not None], started)

    def _test(self, population: Population, users: list[str]) -> None:
        for user, receipt in zip(users, self._strategy.test(users), strict=True):
            if receipt.score is None:
                self.unscored[user] = receipt.error or receipt.note
            else:
                self._add_row(population, user, None, receipt.examples, receipt.score)

    def _log(self, validation: list[float], started: float) -> None:
        cell, strategy, accounts = self._training.cell, self._strategy, self._strategy.accounts
        failed = {user: account.error for user, account in accounts.items() if account.error}
        if len(failed) == len(accounts):
            raise all_failed(cell.method.label, failed)
        self.unscored |= failed
        aucs = [account.auc for account in accounts.values() if account.auc is not None]
        self.sharing = Sharing(
            samples=strategy.ledger.total(),
            auc=fmean(aucs) if aucs else None,
            noted=sum(bool(account.notes) for account in accounts.values()),
        )
        courier = strategy.courier
        record = RoundRecord(
            method=cell.method.label,
            seed=cell.seed,
            sweep=cell.point,
            round=cell.rounds,
            personal=True,
            validation=fmean(validation) if validation else None,
            users=len(accounts) - len(failed),
            bytes_down=courier.sent_bytes,
            bytes_up=courier.received_bytes,
            message_bytes_down=courier.sent_bytes,
            message_bytes_up=courier.received_bytes,
            seconds=round(time.monotonic() - started, 5),
            failed=failed,
        )
        self._folder.log_round(record, durably=True)

    def _write_accounts(self) -> None:
        accounts = self._strategy.accounts
        write_table(
            self._files / "users.csv",
            ["user", "received", "auc", "validation", "note"],
            [
                [
                    user,
                    a.received,
                    a.auc,
                    a.validation,
                    "; ".join(filter(None, [*a.notes, a.error])),
                ]
                for user, a in sorted(accounts.items())
            ],
        )

    @property
    def _network(self) -> dict[str, Any]:
        if isinstance(self._method, NGramSettings):
            return self._method.model_dump(include={"name", "order", "smoothing"})
        return super()._network

    def _save_shared(self, path: Path, notes: dict[str, Any]) -> None:
        """Only where something was trained for all."""
        shared = self._strategy.shared
        if shared and (self._training.cell.rounds or shared is not self._training.chosen):
            save_tensors(path, shared, notes)

    def _exported(self, users: list[str]) -> Iterator[tuple[str, Tensors]]:
        served = [user for user in users if not self._strategy.accounts[user].error]
        for user, (receipt, weights) in zip(served, self._strategy.export(served), strict=True):
            if receipt.error:
                raise RunFailedError(f"the model of {user} could not be saved: {receipt.error}")
            yield user, weights
