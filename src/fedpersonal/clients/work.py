"""One request on one node: which users can take part, and what became of each."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from flwr.app import RecordDict

from fedpersonal import protocol
from fedpersonal.clients.groups import Group, Stack, form_groups
from fedpersonal.clients.method import ClientMethod
from fedpersonal.clients.node import Node
from fedpersonal.clients.store import Store
from fedpersonal.clients.user_state import UserState
from fedpersonal.config.registry import METHODS
from fedpersonal.core.learner import Learner, Tensors
from fedpersonal.core.sgd import after_epochs
from fedpersonal.core.stacking import Stacking
from fedpersonal.datasets.users import User
from fedpersonal.protocol import Report, Request

# Rows of users that are loaded together, so that a request for thousands stays small.
ROWS_AT_ONCE = 2**14


class Work:
    def __init__(self, node: Node, content: RecordDict) -> None:
        self.node, self.report = node, Report()
        self.request = protocol.read_body(content, Request)
        if not self.request.method.stacks:
            self.node = replace(node, stacking=Stacking.one_by_one("as the method needs"))
        self.shared = {
            name: tensor.to(node.device) for name, tensor in protocol.read_tensors(content).items()
        }

    @cached_property
    def store(self) -> Store:
        return Store(self.node, self.request)

    def weights(self, group: Group, server_round: int) -> Tensors:
        """A working copy of the shared tensors, with the user's state after that round."""
        if not self.request.method.keeps_state:
            return group.weights(self.shared)
        (user,) = group.users
        state = UserState(self.store, user).after(server_round)
        return group.weights(self.shared | {k: t.to(self.node.device) for k, t in state.items()})

    def uploaded(self, group: Group, update: Tensors) -> Tensors:
        """The rest of a user's update is its state, if the method has any."""
        request, method = self.request, self.request.method
        if method.keeps_state:
            (user,) = group.users
            state = {name: t[0] for name, t in update.items() if not method.uploads(name)}
            UserState(self.store, user).keep(request.round, state, request.needed_rounds)
        return {name: tensor for name, tensor in update.items() if method.uploads(name)}

    def method(self, learner: Learner) -> ClientMethod[Any]:
        request = self.request
        client_half: type[ClientMethod[Any]] = METHODS[request.method.name].load("clients")
        return client_half(request.method, learner, request.round)

    def for_each_group(
        self, action: Callable[[Group], None], reason_to_skip: Callable[[User], str | None]
    ) -> None:
        """One user's failure is reported, and costs the others nothing."""
        device = self.node.device
        with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
            for users in self._loaded(reason_to_skip):
                for group in form_groups(self.node, users):
                    self._attempt(action, group)

    def _loaded(self, reason_to_skip: Callable[[User], str | None]) -> Iterator[dict[str, User]]:
        users, rows = {}, 0
        for name in self.request.users:
            if name in self.report.failed:
                continue
            try:
                user = self.node.load_user(name)
            except Exception as error:
                self._blame(name, error)
                continue
            if self.request.validating and user.validation is not None:
                user = replace(user, held_out=user.validation)
            elif self.request.refit:
                user = user.with_validation_rows_to_train()
            if reason := reason_to_skip(user):
                self.report.skipped[name] = reason
                continue
            users[name], rows = user, rows + len(user.train.all) + len(user.held_out)
            if rows >= ROWS_AT_ONCE or self.node.stacking.learner is None:
                yield users
                users, rows = {}, 0
        yield users

    def _attempt(self, action: Callable[[Group], None], group: Group) -> None:
        try:
            action(group)
        except Exception as error:
            for name, user in group.users.items():
                if isinstance(group, Stack):  # taken apart, to find whose fault it was
                    self._attempt(action, Group(self.node, {name: user}))
                else:
                    self._blame(name, error)

    def _blame(self, name: str, error: Exception) -> None:
        self.report.failed[name] = f"{type(error).__name__}: {error}"

    def personalized(self, group: Group, epochs: Collection[int]) -> Iterator[tuple[int, Tensors]]:
        """The users' weights after each of these numbers of epochs. It sees train rows alone."""
        rows, method = group.train_rows().all, self.method(group.learner)
        # A user without train rows is served by the shared model.
        for count in epochs:
            if count == 0 or not len(rows):
                yield count, method.own_model(self.weights(group, self.request.round))
        if len(rows) and any(epochs):
            generator = group.generator(self.request.seed, "personalize")
            weights = self.weights(group, self.request.round)
            yield from after_epochs(method.personalize(weights, rows, generator), epochs)
