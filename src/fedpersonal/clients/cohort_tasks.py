"""The tasks of a method that takes many users at once: their models, test scores and blends."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fedpersonal import protocol
from fedpersonal.clients.cohorts import Cohorts, Users
from fedpersonal.clients.user_models import UserModels
from fedpersonal.core.examples import Examples
from fedpersonal.core.tensors import Tensors, with_prefix
from fedpersonal.errors import NO_ROWS
from fedpersonal.methods.blend.method import Blend
from fedpersonal.methods.exchange import CohortMethod, Result
from fedpersonal.models.mixed import MixedModel
from fedpersonal.models.tables import Tables
from fedpersonal.schema import Task
from fedpersonal.storage import storable

TASKS = protocol.PERSONALIZE, protocol.EVALUATE, protocol.BLEND
FEW_ROWS, USERS_AT_ONCE, ROWS_AT_ONCE = 64, 50, 2**12


class CohortTasks:
    def __init__(
        self, method: CohortMethod, models: UserModels, payloads: dict[str, Tensors]
    ) -> None:
        self._method, self._models, self._payloads = method, models, payloads
        self._request = models.request
        self._cohorts = Cohorts(models.node, models.request, models.store)

    def run(self) -> list[Result]:
        steps = self._personalize, self._evaluate, self._blend
        step, found = steps[TASKS.index(self._request.task)], dict[str, Result]()
        for results in self._cohorts.each(lambda users: zip(users, step(users), strict=True)):
            found.update(results)
        found |= self._cohorts.failed
        return [found[user] for user in self._request.users]

    def _personalize(self, users: Users) -> list[Result]:
        models, refit = self._models, self._request.refit
        final = first = self._method.personalize_all(
            self._cohorts.cohort(users, models.shared, refit)
        )
        cohort = self._cohorts.cohort(users, models.unrefitted)
        if refit and any(cohort.validation):
            first = self._method.personalize_all(cohort)
        module = self._module(cohort.shared)
        outputs = deviations = _each(module, module, first, cohort.validation)
        if spread := isinstance(module, MixedModel) and cohort.schema.task is Task.REGRESSION:
            deviations = _each(module, module.deviation, first, cohort.validation)
        return [
            models.finish(name, user, own, outputs[at], deviations[at] if spread else None)
            for at, ((name, user), own) in enumerate(zip(users.items(), final, strict=True))
        ]

    def _evaluate(self, users: Users) -> list[Result]:
        models, rows = self._models, [user.held_out for user in users.values()]
        module = self._module(storable(models.shared))
        outputs = _each(module, module, [storable(models.get(name)) for name in users], rows)
        return [
            Result(note=NO_ROWS)
            if own is None
            else Result(
                examples=len(test),
                scores=dict.fromkeys(self._request.epochs, models.scores(test, own)),
            )
            for test, own in zip(rows, outputs, strict=True)
        ]

    def _blend(self, users: Users) -> list[Result]:
        """Each user's shares, and its own tensors of the candidates that it needs."""
        blend, candidates = self._method, self._models.candidates
        assert isinstance(blend, Blend)
        self._models.check_export()
        found = blend.personalize_all(self._cohorts.cohort(users, self._models.shared))
        for name, own in zip(users, found, strict=True):
            held = [candidates.holds(trial, name, validated=False) for trial in blend.candidates]
            given = self._payloads.get(name, {}).get("shares", torch.zeros(1)).cpu() * torch.tensor(
                held
            )
            if given.any():
                own["shares"] = given / given.sum()
            for at, (trial, share) in enumerate(
                zip(blend.candidates, own["shares"].tolist(), strict=True)
            ):
                if held[at] and (share or at == blend.spread):
                    own |= with_prefix(f"parts.{trial}.", candidates.model(trial, name))
        return [Result(tensors=own) for own in found]

    def _module(self, shared: Tensors) -> Tables:
        module = self._models.learner.network.module
        assert isinstance(module, Tables)
        return module.cpu().holding(shared)


def _each(
    module: Tables,
    function: Callable[[Tensor], Tensor],
    personal: Sequence[Tensors],
    rows: Sequence[Examples],
) -> list[Tensor | None]:
    """The module's `function` of each user's rows, under that user's tensors. None without rows.

    Users with few rows go together, with a copy of their tensors for each row.
    """
    found: list[Tensor | None] = [None] * len(rows)
    shared = dict(module.named_buffers())
    few = [at for at, own in enumerate(rows) if 0 < len(own) <= FEW_ROWS and personal[at]]
    for start in range(0, len(few), USERS_AT_ONCE):
        users = few[start : start + USERS_AT_ONCE]
        sizes, inputs = (
            [len(rows[at]) for at in users],
            torch.cat([rows[at].inputs for at in users]),
        )
        stacked = {
            name: torch.stack([personal[at][name] for at in users]) for name in personal[users[0]]
        }
        module.holding(
            {name: own.repeat_interleave(torch.tensor(sizes), 0) for name, own in stacked.items()}
        )
        for at, own in zip(users, function(inputs).split(sizes), strict=True):
            found[at] = own
    for at in (at for at, own in enumerate(rows) if len(own) and found[at] is None):
        module.holding(shared | personal[at])
        found[at] = torch.cat([function(part) for part in rows[at].inputs.split(ROWS_AT_ONCE)])
    module.holding(shared)
    return found
