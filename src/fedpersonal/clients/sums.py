"""A node's part of `Federation.aggregate`: one sum for all the users of a request."""

from collections.abc import Iterator
from contextlib import suppress

import torch

from fedpersonal import protocol
from fedpersonal.clients.node import Node
from fedpersonal.clients.store import Store
from fedpersonal.core.tensors import Tensors, check_finite, summed
from fedpersonal.datasets.users import User
from fedpersonal.errors import located
from fedpersonal.methods.exchange import Cohort, ExchangeMethod, Result

# The inputs of one cohort, so that a request for a million rows stays small.
VALUES_AT_ONCE = 2**23


class Sums:
    """The sum travels as the result of the first user who did not fail."""

    def __init__(
        self, node: Node, request: protocol.Request, shared: Tensors, store: Store
    ) -> None:
        if not isinstance(method := request.method, ExchangeMethod):
            raise LookupError(f"`{method.name}` has no task {request.task!r}")
        self._node, self._request, self._shared, self._store = node, request, shared, store
        self._task = method.find_task(request.task)
        self._failed: dict[str, Result] = {}

    def run(self) -> list[Result]:
        total = summed(own for users in self._cohorts() for own in self._sums(users))
        users, done = self._request.users, Result()
        results = [self._failed.get(user, done) for user in users]
        if total:
            results[results.index(done)] = Result(tensors=total)
        return results

    def _cohorts(self) -> Iterator[dict[str, User]]:
        users, values = {}, 0
        for name in self._request.users:
            try:
                user = self._node.load_user(name)
            except Exception as error:
                self._failed[name] = Result(error=located(error))
                continue
            users[name] = user.with_validation_rows_to_train() if self._request.refit else user
            if (values := values + users[name].train.all.inputs.numel()) >= VALUES_AT_ONCE:
                yield users
                users, values = {}, 0
        if users:
            yield users

    def _sums(self, users: dict[str, User]) -> Iterator[Tensors]:
        """A cohort that fails is taken apart, so that one user's fault costs the others nothing."""
        try:
            total = self._sum(users)
        except Exception as error:
            if len(users) == 1:
                self._failed |= dict.fromkeys(users, Result(error=located(error)))
                return
            for name, user in users.items():
                yield from self._sums({name: user})
        else:
            yield total

    def _sum(self, users: dict[str, User]) -> Tensors:
        step, who, state = self._request.step, repr(list(users)), {}
        # The two latest states are kept, so that a message that comes again gets the same answer.
        with suppress(LookupError):
            earlier = self._store.get(f"cohort {(step - 1) % 2}", who)
            state = earlier if earlier.pop("step") == step - 1 else {}
        train = [user.train.all for user in users.values()]
        validation = [user.validation or user.train.all[:0] for user in users.values()]
        cohort = Cohort(self._node.schema, self._shared, train, validation, state)
        total = check_finite(self._task(cohort), "sum")
        if state:
            self._store.put(f"cohort {step % 2}", who, state | {"step": torch.tensor(step)})
        return total
