"""Users' own models on a node: what they run in, how they score, and where they wait."""

import math
from functools import cached_property

from torch import Tensor

from fedpersonal import protocol
from fedpersonal.clients.candidates import Candidates
from fedpersonal.clients.node import Node
from fedpersonal.clients.store import Store
from fedpersonal.core.examples import Examples
from fedpersonal.core.learner import Learner
from fedpersonal.core.tensors import Tensors, check_finite
from fedpersonal.datasets.users import User
from fedpersonal.methods.exchange import Result
from fedpersonal.metrics import can_score_in_parts, score, score_in_parts
from fedpersonal.models.factory import personal_network, personal_weights
from fedpersonal.schema import Task

MODEL = "model"
NO_EXPORT = "its node does not allow exporting models"
# A language model has 50,000 outputs or more for each token, so a long text's fit no memory.
OUTPUTS_AT_ONCE = 2**24


class UserModels:
    """Of one request. `unrefitted` are the shared tensors before they saw validation rows."""

    def __init__(
        self, node: Node, request: protocol.Request, shared: Tensors, unrefitted: Tensors
    ) -> None:
        self.node, self.request, self.shared = node, request, shared
        self.unrefitted = shared | unrefitted if unrefitted else shared

    @cached_property
    def store(self) -> Store:
        return Store(self.node, self.request)

    @cached_property
    def candidates(self) -> Candidates:
        return Candidates(self.node, self.request)

    @cached_property
    def learner(self) -> Learner:
        architecture, schema = self.request.method.architecture, self.node.schema
        return Learner(personal_network(self.node.network, schema, architecture), schema.task)

    def whole(self, personal: Tensors, shared: Tensors | None = None) -> Tensors:
        return personal_weights(self.learner.network, shared or self.shared, personal)

    def get(self, user: str) -> Tensors:
        trial = self.request.candidate
        return self.store.get(MODEL, user) if trial is None else self.candidates.model(trial, user)

    def put(self, user: str, personal: Tensors) -> None:
        """A fit's candidate waits for the blend. Any other model is also saved for its owner."""
        if (trial := self.request.candidate) is not None:
            self.candidates.keep_candidate(trial, user, personal)
            return
        self.store.put(MODEL, user, personal)
        if self.node.folder:
            self.store.keep_model(user, self.whole(personal))

    def scores(self, rows: Examples, outputs: Tensor) -> dict[str, float]:
        return score(self.request.metrics, self.node.schema, rows.targets, outputs)

    def scores_in_parts(self, weights: Tensors, rows: Examples) -> dict[str, float] | None:
        """None unless the rows have too many outputs to hold, and the metrics need not have all."""
        schema, names = self.node.schema, self.request.metrics
        size = max(OUTPUTS_AT_ONCE // (math.prod(schema.target_shape) * schema.outputs), 1)
        if schema.task is not Task.NEXT_TOKEN or len(rows) <= size or not can_score_in_parts(names):
            return None
        outputs = (self.learner.predict(weights, part) for part in rows.inputs.split(size))
        return score_in_parts(names, schema, zip(rows.targets.split(size), outputs, strict=True))

    def keep_outputs(self, user: str, outputs: Tensor, deviations: Tensor | None = None) -> None:
        """On validation rows, which a fit blends by."""
        if (trial := self.request.candidate) is not None:
            self.candidates.keep_outputs(trial, user, outputs, deviations)

    def finish(
        self,
        name: str,
        user: User,
        final: Tensors,
        outputs: Tensor | None,
        deviations: Tensor | None = None,
    ) -> Result:
        """Keeps the `final` model. The validation `outputs` are of one without those rows."""
        result = Result()
        if user.validation and outputs is not None:
            result = Result(
                scores={0: self.scores(user.validation, outputs)}, examples=len(outputs)
            )
            self.keep_outputs(name, outputs, deviations)
        self.put(name, check_finite(final, "result"))
        if not len(user.train.all):
            result.note = "it has no train rows, so it keeps the model that it was sent"
        return result

    def check_export(self) -> None:
        if not self.node.consent.exports:
            raise PermissionError(NO_EXPORT)
