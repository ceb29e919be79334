"""A node's tasks. Only `evaluate` reads a test row, and only `fetch` sends a row."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from functools import cache, cached_property, partial

import torch

from fedpersonal import protocol
from fedpersonal.aggregator import Aggregator
from fedpersonal.clients.cohort_tasks import TASKS, CohortTasks
from fedpersonal.clients.cohorts import Cohorts
from fedpersonal.clients.flops import UpdateCost
from fedpersonal.clients.groups import Group, Stack, for_each_user, seed_globally
from fedpersonal.clients.node import Node
from fedpersonal.clients.store import OwnStore, Store, Versions, state_after
from fedpersonal.clients.user_models import MODEL, UserModels
from fedpersonal.core.aggregation import WeightedMean
from fedpersonal.core.examples import Examples, Randomness, TrainRows
from fedpersonal.core.learner import Learner
from fedpersonal.core.seeding import chance, derive_seed
from fedpersonal.core.sgd import after_epochs
from fedpersonal.core.stacking import Stacking
from fedpersonal.core.tensors import (
    Tensors,
    check_finite,
    cloned,
    contiguous,
    floating,
    under_prefix,
    upcast,
)
from fedpersonal.datasets.users import User
from fedpersonal.errors import DROPPED, NO_ROWS, NOT_HELD, describe, located
from fedpersonal.methods import checks
from fedpersonal.methods.base import Client
from fedpersonal.methods.exchange import (
    COHORT,
    NOISE_SEED,
    NOISED_ROWS,
    UNREFITTED,
    CohortMethod,
    ExchangeMethod,
    Result,
    Skip,
    is_noised,
)
from fedpersonal.privacy.aggregators import Gaussian, PrivateAggregator, RowGaussian
from fedpersonal.schema import Role

NO_CONSENT = "its node does not allow sharing"


class Tasks:
    """One request. `run` returns the users' results, and for `train` sets the node's `update`."""

    def __init__(self, node: Node, request: protocol.Request, tensors: Tensors) -> None:
        tensors = {name: tensor.to(node.device) for name, tensor in tensors.items()}
        self._payloads = protocol.by_number(under_prefix(protocol.PAYLOAD, tensors))
        network = node.network
        # Frozen tensors come only if the server's differ from this node's.
        if frozen := {name: tensors[name] for name in network.frozen.keys() & tensors.keys()}:
            node = replace(node, network=network.with_frozen(frozen))
        self.shared = {
            name: upcast(tensor)
            for name, tensor in tensors.items()
            if not name.startswith((protocol.PAYLOAD, UNREFITTED))
            and not (name in frozen or name in network.aliases)
        }
        self._models = UserModels(node, request, self.shared, under_prefix(UNREFITTED, tensors))
        self.node, self.request, self.method = node, request, request.method
        self.learner = Learner(node.network, node.schema.task)
        self._by_user: dict[str, Result] = {}
        self._load = cache(lambda name: node.load_user(name).to(node.device))
        self.update: Tensors = {}
        self.stack_error = ""

    def run(self) -> list[Result]:
        device, task = self.node.device, self.request.task
        with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
            match task:
                case _ if task in TASKS and isinstance(self.method, CohortMethod):
                    numbers = zip(self.request.users, self.request.payloads, strict=False)
                    given = {user: self._payloads.get(number, {}) for user, number in numbers}
                    return CohortTasks(self.method, self._models, given).run()
                case protocol.TRAIN:
                    self._train()
                case protocol.EVALUATE:
                    self._evaluate()
                case protocol.EXPORT:
                    self._for_each_user(self._export)
                case _ if task.startswith(COHORT):
                    cohorts, method = (
                        Cohorts(self.node, self.request, self.store),
                        self._exchange_method,
                    )
                    add = cohorts.private_sum if is_noised(method, task) else cohorts.sum
                    return add(method.find_task(task), self.shared)
                case _:
                    payloads = self.request.payloads or [None] * len(self.request.users)
                    return list(map(self._call, self.request.users, payloads))
        return [self._by_user[user] for user in self.request.users]

    @property
    def store(self) -> Store:
        return self._models.store

    @property
    def _exchange_method(self) -> ExchangeMethod:
        if not isinstance(self.method, ExchangeMethod):
            raise LookupError(f"`{self.method.name}` has no task {self.request.task!r}")
        return self.method

    # Tasks over groups of users

    def _for_each_user(
        self, step: Callable[[Group], None], why_skip: Callable[[User], str] = lambda user: ""
    ) -> None:
        def loaded() -> Iterator[tuple[str, User]]:
            self.node.prefetch(self.request.users)
            for name in (name for name in self.request.users if name not in self._by_user):
                try:
                    user = self.node.load_user(name)
                    if self.request.validating and user.validation is not None:
                        user = replace(user, held_out=user.validation)
                    elif self.request.refit:
                        user = user.with_validation_rows_to_train()
                    reason = why_skip(user)
                except Exception as error:
                    self._by_user[name] = Result(error=describe(error))
                    continue
                if reason:
                    self._by_user[name] = Result(note=reason)
                else:
                    yield name, user

        def on_error(group: Group, error: Exception) -> None:
            self._by_user |= dict.fromkeys(group.users, Result(error=located(error)))
            if isinstance(group, Stack):
                self.stack_error = self.stack_error or describe(error)

        stacks = self.method.can_stack and not isinstance(self.request.aggregator, RowGaussian)
        stacking = (
            self.node.stacking.of_method(self.method.name) if stacks else Stacking.one_by_one("")
        )
        for_each_user(loaded(), step, self.learner, stacking, on_error)

    def _client(
        self, learner: Learner, weights: Tensors, rows: TrainRows, generator: Randomness
    ) -> Client:
        # Our methods change nothing in place, which saves two copies. Another's may.
        if not type(self.method).__module__.startswith("fedpersonal."):
            weights, rows = cloned(weights), replace(rows, all=rows.all.clone())
        weights, schema = learner.working_copy(weights), self.node.schema
        return Client(learner, weights, rows, generator, schema, self.request.round)

    def _versions(self, group: Group) -> list[Versions]:
        return list(map(self.store.versions, group.users)) if self.method.keeps_state else []

    def _client_of(
        self, group: Group, generator: Randomness, versions: list[Versions], state_round: int
    ) -> Client:
        shared = self.shared | self.method.first_state(self.shared) if versions else self.shared
        weights = group.weights(shared, [state_after(own, state_round) for own in versions])
        return self._client(group.learner, weights, group.train_rows(), generator)

    def _train(self) -> None:
        node, request, method, mean = self.node, self.request, self.method, WeightedMean()
        personal = checks.personal_names(method, node.network.info)
        uploaded = checks.uploaded(self.shared, personal, node.network.info, request.privacy)
        origin = floating(method.origin(uploaded, node.network.buffers))
        if isinstance(aggregator := request.aggregator, PrivateAggregator):
            aggregator = aggregator.on_node(request.users, node.simulated)
        per_user = partial(aggregator.per_user, origin=origin)
        for name in request.users if node.failure_rate else ():
            if chance(request.seed, "failure", request.round, name) < node.failure_rate:
                self._by_user[name] = Result(error=DROPPED)

        def probe(rows: TrainRows) -> Client:
            return self._client(self.learner, self.shared, rows.to(node.device), torch.Generator())

        flops = UpdateCost(method, node.network.module, request.round, probe, lambda: self.store)

        def cost(rows: TrainRows) -> int:
            return 0 if request.privacy.epsilon else flops(rows)  # it would tell how many they are

        def too_few_rows(user: User) -> str:
            count, support = len(user.train.all), user.train.support_size
            enough = 0 < support < count if method.needs_query else count > 0
            # To skip a user under DP-SGD would tell whether it has a first row.
            return "" if enough or isinstance(aggregator, RowGaussian) else "too few train rows"

        def step(group: Group) -> None:
            generator = group.generator(request.seed, "train", request.round)
            versions = self._versions(group)
            client = self._client_of(group, generator, versions, request.round - 1)
            if isinstance(aggregator, RowGaussian):
                client = replace(client, dp_sgd=aggregator.dp_sgd(*group.users))
            tensors, loss, weight = checks.client_update(method, client, personal)
            if isinstance(aggregator, PrivateAggregator):  # a user's number of rows is a secret
                weight = client.dp_sgd.rows if client.dp_sgd else 1
            if client.dp_sgd:  # a row that spoils a personal tensor must not stop the update
                tensors = {n: t for n, t in tensors.items() if n in uploaded or t.isfinite().all()}
            check_finite(tensors | {"the loss": loss}, "update")
            shares = [weight] * len(group.users) if isinstance(weight, int | float) else weight
            each = zip(group.users.items(), shares, loss.view(-1).tolist(), strict=True)
            results = {
                name: Result(weight=w, loss=own, flops=cost(user.train), stacked=len(shares) > 1)
                for (name, user), w, own in each
            }
            update = {name: tensor.detach() for name, tensor in tensors.items() if name in uploaded}
            update |= client.dp_sgd.figures(node.device) if client.dp_sgd else {}
            if floating(update) and type(aggregator).per_user is not Aggregator.per_user:
                update |= group.learner.per_user(per_user)(contiguous(floating(update)))
            if method.keeps_state:
                kept = {name: t for name, t in tensors.items() if name not in uploaded}
                states = _unstacked(group, kept).items()
                for (name, state), earlier in zip(states, versions, strict=True):
                    self.store.keep_state(name, state, earlier)
            mean.add_stack(group.by_user(update), shares)
            self._by_user |= results

        self._for_each_user(step, too_few_rows)
        # A node that adds noise does so even if none of its users has trained.
        if mean.weight or isinstance(aggregator, Gaussian):
            self.update = mean.result()
            self.update |= aggregator.per_node(floating(self.update), mean.weight, origin)

    def _personalized(self, group: Group, epochs: Collection[int]) -> Iterator[tuple[int, Tensors]]:
        """The users' models after each of these numbers of epochs. It sees train rows alone."""
        if not self.method.by_epochs:
            (user,) = group.users
            yield 0, self._models.whole(self._models.get(user))
            return
        generator = group.generator(self.request.seed, "personalize")
        client = self._client_of(group, generator, self._versions(group), self.request.round)
        # A user without train rows is served by the shared model.
        for count in (count for count in epochs if count == 0 or not len(client.rows.all)):
            yield count, self._models.whole(self.method.personal_model(client))
        if len(client.rows.all) and any(epochs):
            for count, weights in after_epochs(checks.personalize(self.method, client), epochs):
                yield count, self._models.whole(weights, client.weights)

    def _score(self, group: Group, weights: Tensors, last: bool) -> list[dict[str, float]]:
        """A fit blends by the outputs of the `last` epochs on validation rows."""
        rows, learner = (
            group.held_out(),
            group.learner if isinstance(group, Stack) else self._models.learner,
        )
        if not isinstance(group, Stack) and (found := self._models.scores_in_parts(weights, rows)):
            return [found]
        answered = rows.with_inputs(learner.predict(weights, rows.inputs)).by_user()
        for name, own in zip(group.users, answered, strict=True):
            if last and self.request.validating and len(own):
                self._models.keep_outputs(name, own.inputs)
        return [self._models.scores(own, own.inputs) if len(own) else {} for own in answered]

    def _evaluate(self) -> None:
        asked, in_fit = self.request.epochs, self.request.candidate is not None
        keep = self.request.keep if self.node.folder or in_fit else None
        if keep is not None and not in_fit:
            names = self.node.network.names if self.method.uses_network else self.shared
            self.store.keep_model(None, {name: self.shared[name] for name in names})

        def step(group: Group) -> None:
            tested, scores, models = any(user.held_out for user in group.users.values()), {}, {}
            for epochs, weights in self._personalized(
                group, asked if keep is None else {*asked, keep}
            ):
                if epochs in asked and tested:
                    scores[epochs] = self._score(group, weights, epochs == asked[-1])
                if epochs == keep:
                    models = _unstacked(group, check_finite(weights, "model"))
            for name, model in models.items():
                if in_fit:
                    shared = self._models.whole({})
                    own = {n: t for n, t in model.items() if not torch.equal(t, shared[n])}
                    self._models.put(name, own)
                else:
                    self.store.keep_model(name, model, keep)
            for at, (name, user) in enumerate(group.users.items()):
                found = {epochs: each[at] for epochs, each in scores.items() if len(user.held_out)}
                self._by_user[name] = Result(
                    note="" if found else NO_ROWS,
                    stacked=isinstance(group, Stack),
                    examples=len(user.held_out) if found else 0,
                    scores=found,
                )

        self._for_each_user(step, lambda user: "" if keep is not None or user.held_out else NO_ROWS)

    def _export(self, group: Group) -> None:
        self._models.check_export()
        *_, (_, weights) = self._personalized(group, self.request.epochs)
        for name, model in _unstacked(group, weights).items():
            self._by_user[name] = Result(tensors=model, stacked=isinstance(group, Stack))

    # Tasks for one user at a time

    @cached_property
    def _roles(self) -> dict[str, Role]:
        lazy = {user: Role.TRAINING for user in self.request.users if user in self.node.numbered}
        return {user.id: user.role for user in self.node.users()} | lazy

    def _call(self, user: str, number: int | None) -> Result:
        payload, task = self._payloads.get(number, {}), self.request.task
        try:
            if user not in self._roles:
                raise LookupError("this node does not host it")
            match task:
                case protocol.BACKUP:
                    self._models.check_export()
                    return Result(tensors=self.store.backup(user))
                case protocol.RESTORE:
                    self.store.put(protocol.STATE, user, payload)
                case protocol.FORGET:
                    self.store.remove(MODEL, user)
                case protocol.HELD if (trial := self.request.candidate) is not None:
                    if not self._models.candidates.holds(
                        trial, user, bool(self._load(user).validation)
                    ):
                        raise Skip(NOT_HELD)
                case protocol.FETCH:
                    return self._fetch(user, payload["rows"])
                case protocol.DELIVER:
                    samples = {name: payload[name] for name in ("inputs", "targets")}
                    self.store.put(f"samples {int(payload['part'])}", user, samples)
                case _:
                    return self._run_method(user, task, payload)
        except Skip as reason:
            return Result(note=str(reason))
        except Exception as error:
            return Result(error=located(error))
        return Result()

    def _fetch(self, user: str, positions: torch.Tensor) -> Result:
        if not self.node.consent.given:
            raise Skip(NO_CONSENT)
        if self._roles[user] is not Role.TRAINING:
            raise Skip("only training users offer rows")
        if self.request.privacy.epsilon:
            rows = Examples(**self.store.get(NOISED_ROWS, user))[positions]
        else:
            rows = self._load(user).train.all[positions]
        rows = rows[self.node.consent.release(rows).nonzero()[:, 0]]
        note = "its node has reached its cap" if len(rows) < len(positions) else ""
        return Result(note=note, tensors={"inputs": rows.inputs, "targets": rows.targets})

    def _run_method(self, name: str, task: str, payload: Tensors) -> Result:
        method, user, node = self._exchange_method, self._load(name), self.node
        deliveries = [f"samples {part}" for part in range(self.request.parts.get(name, 0))]
        parts = [Examples(**self.store.get(each, name)) for each in deliveries]
        client = replace(
            self._client(
                self.learner, self._models.unrefitted, user.train, torch.default_generator
            ),
            role=self._roles[name],
            validation=user.validation and user.validation.clone(),
            borrowed=Examples.joined(parts) if parts else None,
            store=OwnStore(self.store, name) if self.request.privacy.epsilon else None,
        )
        payload = {key: t for key, t in payload.items() if node.simulated or key != NOISE_SEED}
        try:
            if task == protocol.PERSONALIZE:
                return self._personalize(method, name, client)
            # Its tasks' answers tell of the user's rows, as a selector and its scores do.
            if method.shares_samples and not node.consent.given:
                raise Skip(NO_CONSENT)
            seed_globally(derive_seed(self.request.seed, task, name), node.device)
            return Result(tensors=check_finite(method.find_task(task)(client, payload), "result"))
        finally:
            # Others' samples stay no longer than they are needed. A site that is killed gets the
            # message again, so it deletes them with its state, when the run has ended.
            for each in () if node.folder and self.request.candidate is not None else deliveries:
                self.store.remove(each, name)

    def _personalize(self, method: ExchangeMethod, name: str, client: Client) -> Result:
        def fitted(client: Client) -> Tensors:
            seed_globally(derive_seed(self.request.seed, "personal", name), self.node.device)
            return next(checks.personalize(method, client)) if len(client.rows.all) else {}

        final = first = fitted(client)
        user = self._load(name)
        learned_more = user.validation or self._models.unrefitted is not self.shared
        if learned_more and self.request.refit and method.refits:
            rows = user.with_validation_rows_to_train().train
            afresh = self._client(self.learner, self.shared, rows, client.generator)
            final = fitted(replace(afresh, role=client.role, borrowed=client.borrowed))
        outputs = None
        if user.validation:
            weights = self._models.whole(check_finite(first, "result"), self._models.unrefitted)
            if scores := self._models.scores_in_parts(weights, user.validation):
                scored = {"scores": {0: scores}, "examples": len(user.validation)}
                return self._models.finish(name, user, final, None).model_copy(update=scored)
            outputs = self._models.learner.predict(weights, user.validation.inputs)
        return self._models.finish(name, user, final, outputs)


def _unstacked(group: Group, weights: Tensors) -> dict[str, Tensors]:
    stacked = group.by_user(weights)
    return {
        user: cloned({name: each[at] for name, each in stacked.items()})
        for at, user in enumerate(group.users)
    }
