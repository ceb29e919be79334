"""A request's users as the cohorts that a method takes at once, and the sum of their results."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from logging import getLogger
from typing import TypeVar

import torch

from fedpersonal import protocol
from fedpersonal.clients.candidates import Candidates
from fedpersonal.clients.node import Node
from fedpersonal.clients.store import Store
from fedpersonal.core.tensors import Tensors, check_finite, summed
from fedpersonal.datasets.users import User
from fedpersonal.errors import located
from fedpersonal.methods.exchange import Cohort, Result
from fedpersonal.privacy.aggregators import Gaussian
from fedpersonal.privacy.settings import refusal
from fedpersonal.privacy.sums import SIZE, SUM, Blocks, clipped_sum
from fedpersonal.storage import checksum, digest, storable

logger = getLogger("fedpersonal")

# The inputs of one cohort, so that a request for a million rows stays small.
VALUES_AT_ONCE = 2**22

T = TypeVar("T")
Users = dict[str, User]


class Cohorts:
    """`failed` has the result of each user who could not be loaded, or for whom a step raised."""

    def __init__(self, node: Node, request: protocol.Request, store: Store) -> None:
        self._node, self._request, self._store = node, request, store
        self.failed: dict[str, Result] = {}

    def cohort(self, users: Users, shared: Tensors, refit: bool = False) -> Cohort:
        """With `refit`, validation rows count as train rows."""
        each = [user.with_validation_rows_to_train() if refit else user for user in users.values()]
        return Cohort(
            self._node.schema,
            storable(shared),
            [user.train.all for user in each],
            [user.validation or user.train.all[:0] for user in each],
            candidate=lambda trial: [self._candidates.validation(trial, name) for name in users],
            unit=self._request.privacy.unit,
        )

    def each(self, step: Callable[[Users], T]) -> Iterator[T]:
        users, values = {}, 0
        for name in self._request.users:
            try:
                user = users[name] = self._node.load_user(name).to(torch.device("cpu"))
            except Exception as error:
                self.failed[name] = Result(error=located(error))
                continue
            outputs = len(user.validation or ()) * self._node.schema.outputs
            if (values := values + user.train.all.inputs.numel() + outputs) >= VALUES_AT_ONCE:
                yield from self._attempt(step, users)
                users, values = {}, 0
        if users:
            yield from self._attempt(step, users)

    def sum(self, task: Callable[[Cohort], Tensors], shared: Tensors) -> list[Result]:
        """It travels as the result of the first user who did not fail."""
        total, done = summed(self.each(lambda users: self._sum(task, users, shared))), Result()
        results = [self.failed.get(user, done) for user in self._request.users]
        if total:
            results[results.index(done)] = Result(tensors=total)
        return results

    def private_sum(
        self, task: Callable[[Cohort], Iterable[Blocks]], shared: Tensors
    ) -> list[Result]:
        """It travels as the first user's result. One who fails adds nothing, and is not named."""
        node, request, size = self._node, self._request, int(shared[SIZE])
        if not isinstance(gaussian := request.aggregator, Gaussian):
            raise refusal(f"`{request.task}` needs `privacy.epsilon`")
        # New noise on the same sum would tell more, so a message that comes again gets the old.
        seen = node.folder or not node.simulated
        keeps = gaussian.node_variance and seen and not gaussian.masked
        asked = digest(repr([request.task, request.users, size, checksum(storable(shared))]))
        asked += gaussian.model_dump_json()
        if keeps and self._store.has(SUM, asked):
            total = self._store.get(SUM, asked)
        else:
            parts = self.each(
                lambda own: clipped_sum(task(self.cohort(own, shared, request.refit)), size)
            )
            clean = {SUM: sum(parts, torch.zeros(size, dtype=torch.float64))}
            noisy = gaussian.on_node(request.users, node.simulated).per_node(clean, 1, clean)
            total = {SUM: noisy[SUM].float()}
            if keeps:
                self._store.put(SUM, asked, total)
        if node.simulated and len(self.failed) == len(request.users):  # the method is at fault
            return [self.failed[user] for user in request.users]
        for user, result in self.failed.items():
            logger.warning("%s: left out %s: %s", request.method.label, user, result.error)
        return [Result(tensors=total), *[Result()] * (len(request.users) - 1)]

    @cached_property
    def _candidates(self) -> Candidates:
        return Candidates(self._node, self._request)

    def _attempt(self, step: Callable[[Users], T], users: Users) -> Iterator[T]:
        """A cohort that fails is taken apart, so that one user's fault costs the others nothing."""
        try:
            found = step(users)
        except Exception as error:
            if len(users) == 1:
                self.failed |= dict.fromkeys(users, Result(error=located(error)))
                return
            for name, user in users.items():
                yield from self._attempt(step, {name: user})
        else:
            yield found

    def _sum(self, task: Callable[[Cohort], Tensors], users: Users, shared: Tensors) -> Tensors:
        step, who, state = self._request.step, repr(list(users)), {}
        # The two latest states are kept, so that a message that comes again gets the same answer.
        with suppress(LookupError):
            earlier = storable(self._store.get(f"cohort {(step - 1) % 2}", who))
            state = earlier if earlier.pop("step") == step - 1 else {}
        cohort = replace(self.cohort(users, shared, self._request.refit), state=state)
        total = check_finite(task(cohort), "sum")
        if state:
            self._store.put(f"cohort {step % 2}", who, state | {"step": torch.tensor(step)})
        return total
