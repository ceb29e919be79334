"""Scoring the kept models beside simple rules, for the report. Nothing here chooses anything."""

from collections import Counter, defaultdict
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from fedpersonal import records
from fedpersonal.core.inputs import predict
from fedpersonal.core.learner import at_targets
from fedpersonal.datasets.own.codebook import Codebook
from fedpersonal.datasets.own.dataset import OwnDataset
from fedpersonal.datasets.own.source import Encoder
from fedpersonal.fitting.importance import Shuffling
from fedpersonal.fitting.learning import OpenVocabulary
from fedpersonal.metrics import area_under_curve
from fedpersonal.models.learning import can_learn
from fedpersonal.report import diagnostics as names
from fedpersonal.report.diagnostics import Bin, Diagnostics, Mean, Scores
from fedpersonal.schema import Role
from fedpersonal.storage import replace_file

# A value for each row under each name. Those of METRICS are scores, or NaN where there is none.
Columns = dict[str, Tensor]
METRICS = "accuracy", "top-5", "log-loss", "mae", "mse", "coverage", "width"
# Bins end at these log odds, and this many standard deviations from the mean.
MAX_ODDS, MAX_DEVIATIONS = 16, 50
# With more than this, the five likeliest are scored too.
MANY_CLASSES = 20
MAX_ENCODED_BYTES = 2**27


class Collector:
    """Takes the users one at a time, so that no model need be kept. Unseen users do not count."""

    def __init__(self, dataset: OwnDataset) -> None:
        self._dataset, self._book = dataset, dataset.book
        self._targets = torch.from_numpy(dataset.targets)
        self._splits = {
            user: own
            for user, own in dataset.splits.items()
            if own.role is Role.TRAINING and len(own.held_out)
        }
        learned = np.concatenate([rows for own in dataset.splits.values() for rows in own[1:3]])
        self._usual = self._totals(learned) / len(learned)
        self._values = _class_values(self._book)
        self._shuffling = Shuffling(dataset, self._splits)
        self._found: dict[str, list[Columns]] = defaultdict(list)

    @torch.no_grad()
    def add(self, user: str, model: nn.Module, outputs: Tensor) -> None:
        """`outputs` are the model's for the user's test rows."""
        if (split := self._splits.get(user)) is None:
            return
        test, learned = split.held_out, np.concatenate([split.train, split.validation])
        targets = self._targets[test]
        found = {names.KEPT: self._scored(targets, outputs)}
        if hasattr(model, "interval"):
            found[names.KEPT] |= self._intervals(model, test, outputs)
        if self._book.lags:
            frozen = predict(model, torch.from_numpy(self._frozen_inputs(test)))
            found[names.FROZEN] = self._scored(targets, frozen)
        if can_learn(model):
            found[names.LEARNING] = self._learning(model, test)
        for name, usual in self._usual_outputs(learned).items():
            found[name] = self._scored(targets, usual)
        for name, answers in self._last_answers(test, found[names.OWN_USUAL]["answer"]).items():
            found[name] = self._of_answers(targets, answers)
        for name, columns in found.items():
            self._found[name].append(columns)
        self._shuffling.add(user, lambda inputs: predict(model, inputs, len(inputs)))

    def write(self, folder: Path) -> None:
        replace_file(folder / records.DIAGNOSTICS, self.sums().model_dump_json() + "\n")

    def sums(self) -> Diagnostics:
        if not self._found:
            return Diagnostics()
        tables = {name: _table(users) for name, users in self._found.items()}
        kept, quantity = tables[names.KEPT], self._book.target is not None
        pairs = kept[["target", "answer"]].to_numpy()
        distinct, rows = np.unique(_bin(pairs) if quantity else pairs, axis=0, return_counts=True)
        counts: dict[int, dict[int, int]] = defaultdict(dict)
        for (true, answer), count in zip(distinct.tolist(), rows.tolist(), strict=True):
            counts[true][answer] = count
        return Diagnostics(
            users=len(self._found[names.KEPT]),
            rows=len(kept),
            scores={name: self._summed(name, table) for name, table in tables.items()},
            pairs=counts,
            variation=(kept.target.sum(), (kept.target**2).sum()) if quantity else None,
            importance=self._shuffling.found,
        )

    @cached_property
    def _inputs(self) -> Encoder:
        return self._for_test_rows(self._dataset.encode)

    @cached_property
    def _frozen_inputs(self) -> Encoder:
        return self._for_test_rows(self._dataset.frozen_inputs)

    def _for_test_rows(self, encode: Encoder) -> Encoder:
        """All at once where they fit, since a call costs more than its few rows do."""
        rows = np.sort(np.concatenate([own.held_out for own in self._splits.values()]))
        if len(rows) * self._dataset.schema.row_bytes > MAX_ENCODED_BYTES:
            return encode
        inputs = encode(rows)
        return lambda own: np.asarray(inputs[rows.searchsorted(own)])

    def _totals(self, rows: np.ndarray) -> Tensor:
        """The sum of the quantity, or the count of each class."""
        targets = self._targets[rows]
        if self._book.target:
            return targets.double().sum().reshape(1)
        return targets[targets >= 0].bincount(minlength=len(self._book.labels)).double()

    def _usual_outputs(self, learned: np.ndarray) -> dict[str, Tensor]:
        """One row of outputs that serves for all test rows."""
        totals = self._totals(learned)
        if self._book.target:
            own = totals / len(learned) if len(learned) else self._usual
            return {names.OWN_USUAL: own[None], names.USUAL: self._usual[None]}
        # All users' shares count as one more row: they break ties, and no class is impossible.
        usual = self._usual.clamp(min=1e-9)[None]
        return {names.OWN_USUAL: (totals + usual).log(), names.USUAL: usual.log()}

    def _last_answers(self, test: np.ndarray, otherwise: Tensor) -> dict[str, Tensor]:
        if self._book.kind == "tokens":
            return {names.LAST: torch.from_numpy(self._dataset.encode(test)[:, -1])}
        return {
            name: torch.from_numpy(np.where(np.isnan(last), otherwise, last)).to(otherwise)
            for name, frozen in ((names.LAST, False), (names.LAST_FROZEN, True))
            if (last := self._dataset.last_labels(test, frozen)) is not None
        }

    @cached_property
    def _vocabulary(self) -> OpenVocabulary:
        return OpenVocabulary(self._dataset.source, self._book)

    def _learning(self, model: nn.Module, test: np.ndarray) -> Columns:
        """Without the log loss, which would cover tokens that the frozen one leaves out."""
        parts = [self._scored(*part) for part in self._vocabulary.scored(model, test)]
        kept = parts[0].keys() & {"target", "accuracy", "top-5"}
        return {name: torch.cat([part[name] for part in parts]) for name in kept}

    def _intervals(self, model: nn.Module, test: np.ndarray, outputs: Tensor) -> Columns:
        if self._book.target is None:
            return {}
        inputs, targets = (
            torch.from_numpy(self._inputs(test)),
            self._targets[test].flatten(),
        )
        lower, upper = (end.flatten() for end in model.interval(inputs, outputs))  # type: ignore[operator]
        covered = (lower <= targets) & (targets <= upper)
        return {"coverage": covered, "width": (upper - lower) * self._book.target.scale}

    def _of_answers(self, targets: Tensor, answers: Tensor) -> Columns:
        """The scores that need no probabilities."""
        if self._book.target:
            targets, answers = targets.flatten().double(), answers.double()
            errors = _errors((answers - targets) * self._book.target.scale)
            return {"target": targets, "answer": answers, **errors}
        right = (answers == targets) & (targets >= 0)
        found = {"target": targets, "answer": answers, "accuracy": right}
        if self._values is not None:
            found |= _errors(self._value_of(answers) - self._value_of(targets))
        return found

    def _scored(self, targets: Tensor, outputs: Tensor) -> Columns:
        """`outputs` has a row for each target, or one for all."""
        rows = len(targets)
        if self._book.target:
            found = self._of_answers(targets, outputs.flatten().expand(rows))
            return found | {"predicted": found["answer"], "observed": found["target"]}
        logs, known = at_targets(outputs, targets).log_softmax(1), targets >= 0
        likeliest, answers = logs.max(1)
        found = self._of_answers(targets, answers.expand(rows))
        own = logs.expand(rows, -1).gather(1, targets.clamp(min=0)[:, None])[:, 0]
        found["log-loss"] = (-own).where(known, torch.nan)
        if len(self._book.labels) > (5 if self._book.kind == "tokens" else MANY_CLASSES):
            found["top-5"] = (logs.topk(5).indices == targets[:, None]).any(1)
        if self._values is not None:  # the expected value has the least squared error
            found |= _errors(logs.double().exp() @ self._values - self._value_of(targets))
        if logs.shape[1] != 2:
            chances, observed = likeliest.double().exp(), found["accuracy"]
            return found | {"predicted": chances.expand(rows), "observed": observed}
        chances = (logs[:, 1] - logs[:, 0]).double().sigmoid().expand(rows)
        return found | {"predicted": chances, "observed": targets == 1}

    def _value_of(self, classes: Tensor) -> Tensor:
        assert self._values is not None
        return self._values[classes.clamp(min=0)].where(classes >= 0, torch.nan)

    def _summed(self, name: str, table: pd.DataFrame) -> Scores:
        scores, two = table[[m for m in METRICS if m in table]], len(self._book.labels) == 2
        found = Scores(by_row=_means(scores), by_user=_means(scores.groupby(table.user).mean()))
        if not self._book.target and self._book.kind != "tokens":
            found.hits = dict(Counter(table.target[table.accuracy].tolist()))
        if "predicted" in table and (two or name == names.KEPT):
            found.bins = self._bins(table)
        if "predicted" in table and two:
            areas = [
                area_under_curve(own["predicted"][second], own["predicted"][~second])
                for own in self._found[name]
                if 0 < (second := own["observed"]).sum() < len(second)
            ]
            found.by_user |= {"auc": Mean(sum(areas), len(areas))} if areas else {}
        return found

    def _bins(self, table: pd.DataFrame) -> dict[int, Bin]:
        if self._book.target:
            places = _bin(table.predicted.to_numpy())
        else:
            odds = torch.tensor(table.predicted.to_numpy()).logit().clamp(-MAX_ODDS, MAX_ODDS)
            places = (odds / names.ODDS_STEP).round().long().numpy()
        sums = table.assign(rows=1).groupby(places)[list(Bin._fields)].sum()
        return {place: Bin(*own) for place, *own in sums.itertuples()}


def _class_values(book: Codebook) -> Tensor | None:
    """Of ordered classes that are numbers, such as ratings."""
    try:
        values = [float(label) for label in book.labels] if book.ordered else None
    except ValueError:
        return None
    return None if values is None else torch.tensor(values, dtype=torch.float64)


def _errors(gaps: Tensor) -> Columns:
    return {"mae": gaps.abs(), "mse": gaps.square()}


def _table(users: list[Columns]) -> pd.DataFrame:
    """A score that only some users' models give, such as coverage, is NaN for the others."""
    sizes = [len(own["target"]) for own in users]
    columns = {
        name: torch.cat(
            [
                own[name] if name in own else torch.full((size,), torch.nan)
                for own, size in zip(users, sizes, strict=True)
            ]
        ).numpy()
        for name in dict.fromkeys(name for own in users for name in own)
    }
    return pd.DataFrame(columns | {"user": np.repeat(np.arange(len(users)), sizes)})


def _means(scores: pd.DataFrame) -> dict[str, Mean]:
    filled = {str(metric): own.dropna().astype(float) for metric, own in scores.items()}
    return {metric: Mean(own.sum(), len(own)) for metric, own in filled.items() if len(own)}


def _bin(quantities: np.ndarray) -> np.ndarray:
    within = quantities.clip(-MAX_DEVIATIONS, MAX_DEVIATIONS)
    return np.asarray((within / names.QUANTITY_STEP).round(), int)
