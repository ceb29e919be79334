"""The methods' requests at a site: what is refused, and what is taken out of each reply."""

import hashlib
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from statistics import fmean

from flwr.app import RecordDict
from pydantic import TypeAdapter

from fedpersonal import protocol, records
from fedpersonal.clients import handlers
from fedpersonal.clients.node import Node
from fedpersonal.clients.privacy import withheld_result, without_row_counts
from fedpersonal.clients.tasks import NO_CONSENT
from fedpersonal.config.experiment import Experiment
from fedpersonal.datasets.own.dataset import OwnDataset
from fedpersonal.errors import DROPPED, NO_ROWS, NOT_HELD, BadInputError
from fedpersonal.methods.blend.method import Blend
from fedpersonal.methods.exchange import COHORT, Result
from fedpersonal.privacy.settings import PrivacySettings
from fedpersonal.protocol import Reply, Request
from fedpersonal.schema import UserInfo
from fedpersonal.sites.notice import is_built_in
from fedpersonal.storage import digest, replace_file

KEPT = "the site has the details"
# They would send a user's model or state, or replace it.
NEVER = protocol.EXPORT, protocol.BLEND, protocol.BACKUP, protocol.RESTORE
# Under privacy, their answers are the same whatever the site's rows are.
SILENT = protocol.EVALUATE, protocol.PERSONALIZE, protocol.FORGET, protocol.HELD
_OF_THE_MACHINE = re.compile(r"MemoryError|\w+Error: \[Errno \d+\] cannot write ")
_RESULTS = TypeAdapter(dict[str, Result])


def pseudonyms(site: str, dataset: OwnDataset) -> dict[str, UserInfo]:
    """The users, by their places in an order that their labels decide.

    The organizer cannot work that out. With a random key, other users would be sampled in each run.
    Under privacy the ids decide, or the order would tell of the rows.
    """
    key, width = hashlib.sha256(dataset.targets.tobytes()).hexdigest(), len(str(len(dataset.users)))
    if dataset.settings.privacy_unit:
        key = digest(repr(sorted(user.id for user in dataset.users)))
    users = sorted(dataset.users, key=lambda user: digest(key + user.id))
    return {f"{site}/{place:0{width}}": user for place, user in enumerate(users, 1)}


def disguised(users: dict[str, UserInfo], has_epsilon: bool) -> list[UserInfo]:
    found = [replace(user, id=pseudonym) for pseudonym, user in users.items()]
    return without_row_counts(found) if has_epsilon else found


def beyond(what: str) -> BadInputError:
    return BadInputError(
        f"the organizer asks for {what}, which goes beyond its invitation, so nothing was sent; "
        "ask it to start the run again with the same version of fedpersonal"
    )


def check_privacy(asked: PrivacySettings, told: PrivacySettings) -> None:
    """The schema's share follows from all sites' headers, so no invitation can state it."""
    if asked.model_dump(exclude={"schema_share"}) != told.model_dump(exclude={"schema_share"}):
        raise beyond("other settings of secure sums or privacy")


class Boundary:
    """The node knows its users by their real ids, so their seeds and files are those of a `fit`.

    `keep_error` gets the text of each error.
    """

    def __init__(
        self,
        node: Node,
        users: dict[str, UserInfo],
        experiment: Experiment,
        keep_error: Callable[[str], None],
    ) -> None:
        self.node, self._users, self._keep_error = node, users, keep_error
        self._experiment = experiment
        methods = (m for each in experiment.methods for m in (each, each.round_method) if m)
        self._methods = [method.model_dump() for method in methods]

    def register(self, data_hash: str) -> RecordDict:
        changes = {"partition": None, "partitions": None, "data_hash": data_hash}
        users = disguised(self._users, bool(self._experiment.privacy.epsilon))
        return handlers.register(replace(self.node, users=lambda: users, **changes))  # type: ignore[arg-type]

    def reply(self, message_type: str, content: RecordDict) -> RecordDict:
        request = protocol.read_body(content, Request)
        self._check(request)
        users = [self._users[user].id for user in request.users]
        parts = {self._users[user].id: count for user, count in request.parts.items()}
        request = request.model_copy(update={"users": users, "parts": parts})
        received = protocol.read_tensors(content)
        answer = handlers.reply(self.node, message_type, request, received, withhold=False)
        reply = protocol.read_body(answer, Reply)
        self._keep(request, reply)
        told = Reply(
            results=_without_own_figures(request, reply.results),
            stack_error=_kind(reply.stack_error),
        )
        if request.privacy.epsilon:
            told = Reply(results=_under_privacy(request, reply.results))
        return protocol.write(told, answer.array_records["arrays"])

    def _check(self, request: Request) -> None:
        experiment, method = self._experiment, request.method
        if strangers := {*request.users, *request.parts} - self._users.keys():
            raise beyond(f"the unknown user {min(strangers)!r:.80}")
        of_blend = isinstance(method, Blend) and request.task.startswith(COHORT)
        if not (of_blend or method.model_dump() in self._methods):
            raise beyond(f"the method `{method.label}`")
        if request.task in NEVER or request.private:
            raise beyond("users' own models")
        validated = request.validating and all(
            self._users[u].validation_rows for u in request.users
        )
        if request.task == protocol.EVALUATE and request.epochs and not validated:
            raise beyond("scores on test rows")
        if request.seed != experiment.seeds[0]:
            raise beyond("another seed")
        check_privacy(request.privacy, experiment.privacy)

    def _keep(self, request: Request, reply: Reply) -> None:
        """The errors, and for the site's own report the validation scores of its candidates."""
        results, label = dict(zip(request.users, reply.results, strict=True)), request.method.label
        for user, result in results.items():
            # These are the machine's and will pass. Going on without the user would alter the run.
            if _OF_THE_MACHINE.match(result.error):
                raise OSError(f"{label}: {result.error}")
            if result.error and result.error != DROPPED:
                self._keep_error(f"{label}: {user!r}: {result.error}")
            elif _may_quote(request, result):
                self._keep_error(f"{label}: {user!r}: {result.note}")
        if reply.stack_error:
            self._keep_error(f"{label}: a stack of users: {reply.stack_error}")
        validates = request.validating or request.task == protocol.PERSONALIZE
        if validates and request.candidate is not None:
            name = f"{request.candidate}-{digest(repr(request.users))}.json"
            replace_file(self._validation / name, _RESULTS.dump_json(results))

    def validation(self, trial: int) -> dict[str, Result]:
        found: dict[str, Result] = {}
        for path in sorted(self._validation.glob(f"{trial}-*.json")):
            with records.reading(path):
                found |= _RESULTS.validate_json(path.read_bytes())
        return found

    @property
    def _validation(self) -> Path:
        assert self.node.folder
        return self.node.folder / records.VALIDATION


def _under_privacy(request: Request, results: list[Result]) -> list[Result]:
    """Not even who failed. A site makes any model that it lacks when it finishes."""
    if request.task == protocol.TRAIN:
        return [withheld_result(request, result) for result in results]
    return [Result(note=NO_ROWS * (request.task == protocol.EVALUATE))] * len(results)


def _without_own_figures(request: Request, results: list[Result]) -> list[Result]:
    """A round is chosen by the mean over all users, which stays right if each has its site's."""
    first = request.metrics[0] if request.metrics and request.validating else None
    scores: dict[int, list[float]] = {}
    for epochs, own in (each for result in results for each in result.scores.items()):
        if first in own:
            scores.setdefault(epochs, []).append(own[first])
    means = {epochs: {str(first): fmean(each)} for epochs, each in scores.items()}

    def told(result: Result) -> Result:
        scored = result.scores if request.validating else {}
        return Result(
            error=result.error if result.error == DROPPED else _kind(result.error),
            note=KEPT if _may_quote(request, result) else result.note,
            scores={
                epochs: means[epochs] if first in own else {} for epochs, own in scored.items()
            },
            **result.model_dump(include={"weight", "flops", "stacked", "examples"}),
        )

    return list(map(told, results))


def _may_quote(request: Request, result: Result) -> bool:
    """Our own notes are fixed sentences."""
    return not is_built_in(request.method) and result.note not in (
        "",
        NO_CONSENT,
        NO_ROWS,
        NOT_HELD,
    )


def _kind(error: str) -> str:
    """Of a long text only the end was kept, which may be anything."""
    kind, colon, _ = error.partition(": ")
    return error and f"{kind if colon and kind.isidentifier() else 'Error'}: {KEPT}"
