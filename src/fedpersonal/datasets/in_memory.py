"""Users whose rows someone hands over as tensors, arrays or torch Datasets."""

import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import torch
from torch import Tensor
from torch.utils.data import Dataset, default_collate

from fedpersonal.core.examples import Examples, TrainRows
from fedpersonal.core.inputs import pack
from fedpersonal.core.learner import PADDING
from fedpersonal.core.tensors import upcast
from fedpersonal.datasets.users import FederatedDataset, User, support_size
from fedpersonal.errors import BadInputError
from fedpersonal.schema import InputField, Role, Schema, Task, UserInfo
from fedpersonal.settings import nearest

Rows = tuple[Any, Any] | Mapping[str, Any] | Dataset[Any]
TaskName = Literal["classification", "regression", "next-token", "last-token"]


@dataclass(frozen=True)
class UserData:
    """One user's rows, each part as `(inputs, targets)` or as a Dataset of such pairs.

    A part may also be a dictionary with `labels`, as a `transformers` model takes it.

    Inputs are a tensor, or a dictionary or tuple of tensors. The meta-learning methods adapt on the
    first `support` share of `train`. `validation` is scored between rounds, and `test` only at the
    end. Unless it `trains`, the user takes no part in the rounds and still gets a model.
    """

    train: Rows
    validation: Rows | None = None
    test: Rows | None = None
    support: float = 0.5
    trains: bool = True


def parse_task(task: str) -> Task:
    if task not in list(Task):
        raise BadInputError(f"unknown task `{task}`; {nearest(task, Task)}")
    return Task(task)


class InMemoryDataset(FederatedDataset):
    """`outputs` is the number of classes or tokens, by default one more than the largest seen.

    Fractions are converted to `dtype`, by default float32.
    """

    def __init__(
        self,
        users: Mapping[str, UserData],
        task: TaskName = "classification",
        outputs: int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        if not isinstance(users, Mapping) or {type(each) for each in users.values()} != {UserData}:
            raise BadInputError("`data` must return a UserData, or a mapping from ids to them")
        self._task, self._dtype = parse_task(task), upcast(torch.empty(0, dtype=dtype)).dtype
        self._fields: tuple[InputField, ...] = ()
        self.by_id = {str(name): self._user(str(name), own) for name, own in users.items()}
        self.users = [
            UserInfo(
                name,
                Role.TRAINING if own.trains else Role.UNSEEN,
                len(user.train.all),
                len(user.validation or ()),
            )
            for (name, user), own in zip(self.by_id.items(), users.values(), strict=True)
        ]
        if (first := next(self._parts(), None)) is None:
            raise BadInputError(
                f"the node of user {self.users[0].id} has no row at all; leave it out"
            )
        if self._task is Task.REGRESSION:
            outputs = first.targets[0].numel()
        outputs = outputs or 1 + max(map(self._largest, self._parts()))
        self.schema = Schema(self._task, first.inputs.shape[1:], outputs, fields=self._fields)

    def load(self, index: int) -> User:
        return self.by_id[self.users[index].id]

    @cached_property
    def data_hash(self) -> str:
        whole = hashlib.sha256(repr(self.users).encode())
        for part in self._parts():
            whole.update(part.inputs.numpy(force=True).tobytes())
            whole.update(part.targets.numpy(force=True).tobytes())
        return whole.hexdigest()

    def _parts(self) -> Iterator[Examples]:
        for user in self.by_id.values():
            yield from filter(None, (user.train.all, user.validation, user.held_out))

    def _largest(self, rows: Examples) -> int:
        numbers = [rows.targets, *[rows.inputs] * self._task.reads_tokens]
        return max(int(each.max()) for each in numbers)

    def _user(self, name: str, own: UserData) -> User:
        if not 0 < own.support < 1:
            raise BadInputError(
                f"user {name}: `support` must be between 0 and 1, not {own.support}"
            )
        train, validation, test = (
            self._examples(f"user {name}, `{part}`", getattr(own, part))
            for part in ("train", "validation", "test")
        )
        rows = train or (test or validation or Examples(torch.empty(0), torch.empty(0)))[:0]
        support = max(support_size(len(rows), own.support), 0)
        return User(TrainRows(rows, support), test or rows[:0], validation)

    def _examples(self, where: str, rows: Any) -> Examples | None:
        if hasattr(rows, "with_format"):  # a Dataset of Hugging Face's `datasets`
            rows = rows.with_format("torch")[:] if len(rows) else None
        if isinstance(rows, Dataset):
            items = [rows[at] for at in range(len(rows))]  # type: ignore[arg-type]
            rows = default_collate(items) if items else None
            if isinstance(rows, list) and len(rows) > 2:  # several inputs, and the target last
                rows = rows[:-1], rows[-1]
        if isinstance(rows, Mapping):
            rows = self._as_pair(where, dict(rows))
        if rows is None:
            return None
        if not isinstance(rows, tuple | list) or len(rows) != 2:
            raise BadInputError(f"{where}: give (inputs, targets), or a Dataset of such pairs")
        targets = torch.as_tensor(rows[1])
        inputs = self._inputs(where, rows[0], len(targets))
        regression = self._task is Task.REGRESSION
        if not regression and targets.is_floating_point() and len(targets):
            raise BadInputError(f"{where}: classes must be integers; or give task='regression'")
        return Examples(inputs, targets.to(self._dtype if regression else torch.int64)) or None

    def _as_pair(self, where: str, columns: dict[str, Any]) -> tuple[Any, Any]:
        """From a dictionary as `transformers` takes it, where labels of tokens are not shifted."""
        for key, values in columns.items():
            try:
                columns[key] = torch.as_tensor(values)
            except (TypeError, ValueError, RuntimeError):
                raise BadInputError(
                    f"{where}: `{key}` is not an array of numbers; remove it, or pad its rows to "
                    "one length"
                ) from None
        labels = columns.pop("labels" if "labels" in columns else "label", None)
        if self._task is Task.NEXT_TOKEN and "input_ids" in columns:
            ids = columns["input_ids"]
            labels = ids if labels is None else labels
            if labels.shape != ids.shape or ((labels != ids) & (labels != PADDING)).any():
                return columns, labels  # they are the next tokens already
            real = columns.get("attention_mask", torch.ones_like(labels)).bool()
            following = labels[:, 1:].where(real[:, 1:] & real[:, :-1], PADDING)
            labels = torch.nn.functional.pad(following, (0, 1), value=PADDING)
        if labels is None:
            raise BadInputError(f"{where}: its dictionary has no `labels`")
        return columns, labels

    def _inputs(self, where: str, given: Any, count: int) -> Tensor:
        def tensor(values: Any) -> Tensor:
            found = torch.as_tensor(values)
            if len(found) != count:
                raise BadInputError(f"{where}: it has {len(found)} inputs and {count} targets")
            return found.to(self._dtype) if found.is_floating_point() else found

        if isinstance(given, Mapping):
            # Tokens go first, where a Schema looks for their shape; the rest in any one order.
            keys = sorted(given, key=lambda key: (key != "input_ids", key))
            packed, fields = pack({key: tensor(given[key]) for key in keys})
        elif isinstance(given, tuple | list) and given and all(map(_is_batch, given)):
            packed, fields = pack(list(map(tensor, given)))
        else:
            return tensor(given)
        if count and self._fields not in ((), fields):
            raise BadInputError(f"{where}: its inputs are {fields}, and others' are {self._fields}")
        self._fields = fields if count else self._fields
        return packed


def _is_batch(part: Any) -> bool:
    """A tuple of tensors is several inputs. A list of plain rows is one."""
    return isinstance(part, Tensor) and part.dim() > 0
