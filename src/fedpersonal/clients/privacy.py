"""What a node keeps to itself in a run with an epsilon."""

from dataclasses import replace
from logging import getLogger

from fedpersonal import protocol
from fedpersonal.clients.wrappers import WITHHELD
from fedpersonal.errors import NO_ROWS
from fedpersonal.methods.exchange import COHORT, ExchangeMethod, Result, is_noised
from fedpersonal.privacy.aggregators import PrivateAggregator, RowGaussian
from fedpersonal.privacy.settings import refusal
from fedpersonal.schema import UserInfo

logger = getLogger("fedpersonal")

# Nothing of the rows is in their answers, once `withheld` has taken the scores out.
_SILENT = (
    *(protocol.EVALUATE, protocol.PERSONALIZE, protocol.FORGET, protocol.DELIVER),
    *(protocol.HELD, protocol.RESTORE),
)
_EXPERIMENTERS = protocol.EXPORT, protocol.BACKUP, protocol.BLEND


def check_counted(request: protocol.Request, simulated: bool) -> None:
    """Refuses a task whose answer would be neither noised nor withheld."""
    task, method = request.task, request.method
    if task == protocol.TRAIN:
        counted = isinstance(request.aggregator, PrivateAggregator)
    elif task == protocol.FETCH:  # it reads only copies that a noised task has made
        counted = True
    elif task in (*_SILENT, *_EXPERIMENTERS):
        counted = task in _SILENT or (simulated and task in _EXPERIMENTERS)
    else:
        counted = isinstance(method, ExchangeMethod) and is_noised(method, task)
    if task == protocol.TRAIN or task.startswith(COHORT):  # or one user would count twice
        counted &= len(set(request.users)) == len(request.users)
    if not counted:
        raise refusal(f"the answer to `{task}` would leave the node without noise")


def without_row_counts(users: list[UserInfo]) -> list[UserInfo]:
    return [replace(user, train_rows=1, validation_rows=0) for user in users]


def withheld(request: protocol.Request, results: list[Result]) -> list[Result]:
    """A real node's results, without a score, a count or an error's text."""
    for user, result in zip(request.users, results, strict=True):
        if result.error:
            logger.warning("%s failed in `%s`: %s", user, request.task, result.error)
    return [withheld_result(request, result) for result in results]


def withheld_result(request: protocol.Request, result: Result) -> Result:
    training = request.task == protocol.TRAIN
    if training and isinstance(request.aggregator, RowGaussian) and result.weight:
        return Result(weight=result.weight)
    # To a server that is not trusted, a user who failed looks like one who changed nothing.
    hides = not (request.privacy.trusts_server or isinstance(request.aggregator, RowGaussian))
    if result.error and not (training and hides):
        return Result(error=WITHHELD)
    if training:
        return Result(weight=1)
    if request.task == protocol.EVALUATE:
        return Result(note=NO_ROWS)
    if request.method.shares_samples and request.task not in _SILENT:
        return Result(note=result.note, tensors=result.tensors)  # it speaks of consent or budget
    return result if request.task == protocol.HELD else Result(tensors=result.tensors)
