"""A site's own account of privacy. It counts each noisy answer, whatever the organizer's says."""

import hashlib
import math
from collections.abc import Callable
from pathlib import Path

from flwr.app import ConfigRecord, RecordDict

from fedpersonal import protocol
from fedpersonal.errors import BadInputError
from fedpersonal.methods import checks
from fedpersonal.methods.exchange import COHORT, ExchangeMethod, is_noised
from fedpersonal.privacy.aggregators import Gaussian, RowGaussian
from fedpersonal.privacy.ledger import LEDGER, TOTAL_DELTA, Charge, Ledger, Spending
from fedpersonal.privacy.settings import PrivacySettings, Unit
from fedpersonal.report.privacy import rounded_up
from fedpersonal.schema import Schema
from fedpersonal.sites.boundary import SILENT, beyond
from fedpersonal.sites.folders import ANSWERS
from fedpersonal.storage import checksum, load_tensors, save_tensors

# The largest total epsilon for each unit.
Caps = dict[Unit, float]
FLAGS: dict[Unit, str] = {"user": "--max-epsilon", "row": "--max-row-epsilon"}
# The same noise costs this much more when the accountant adds it up in another order.
ROUNDING = 1 + 1e-6


def check_caps(ledger: Ledger, caps: Caps, what: str = "this run") -> None:
    for unit, cap in caps.items():
        if (total := ledger.epsilon(unit)) <= cap * ROUNDING:
            continue
        found = (
            f"its epsilon for a {unit} would be {rounded_up(total)} at delta {TOTAL_DELTA:g}"
            if math.isfinite(total)
            else f"it would have no guarantee for a {unit}"
        )
        earlier = f" and the earlier ones in {LEDGER}" * (len(ledger.runs) > 1)
        raise BadInputError(
            f"{FLAGS[unit]} is {cap:g}, and with {what}{earlier}, {found}, "
            "so the site sends nothing more"
        )


def charge_of(request: protocol.Request, schema: Schema) -> Charge | None:
    """What the answer would cost, by the noise that this site itself would add."""
    privacy, noise, method = request.privacy, request.aggregator, request.method
    what, trains = f"{method.label}: {request.task}", request.task == protocol.TRAIN
    if request.task in SILENT:
        return None
    if trains and isinstance(noise, RowGaussian):
        if privacy.unit == "row" and checks.dp_sgd_epochs(method, schema):
            keys = noise.model_dump(include={"noise_multiplier", "sampling_rate", "steps"})
            return Charge(what=what, **keys)
    elif isinstance(noise, Gaussian) and (noise.node_variance, noise.masked) == (
        1,
        privacy.secure_sums,
    ):
        sums = isinstance(method, ExchangeMethod) and request.task.startswith(COHORT)
        if trains:  # another row makes another update, which may point the other way
            return Charge(
                what=what, noise_multiplier=noise.deviation / (1 + (privacy.unit == "row"))
            )
        if sums and is_noised(method, request.task):  # type: ignore[arg-type]
            return Charge(what=what, noise_multiplier=noise.deviation)
    raise beyond(f"`{request.task}` without this site's noise")


class SiteBudget:
    """It grants the invitation's epsilon once for its `version`, and again if it `renews`.

    A run is known by the versions of all sites, since it begins anew when any of them changes.
    """

    def __init__(
        self, folder: Path, version: str, privacy: PrivacySettings, caps: Caps, renews: bool
    ) -> None:
        self._folder, self._version, self._privacy = folder, version, privacy
        self._caps, self._renews = caps, renews

    def answer(
        self,
        versions: str,
        charge: Charge,
        asked: RecordDict,
        make: Callable[[], RecordDict],
        lasts: bool = False,
    ) -> RecordDict:
        """The latest message, or one that `lasts`, gets the same answer again at no cost."""
        key = f"{self._version} {_digest(asked)}"
        path = (
            self._folder / ANSWERS / f"{key.replace(' ', '-') if lasts else 'latest'}.safetensors"
        )
        if path.exists():
            tensors, notes = load_tensors(path, "delete it")
            if notes["key"] == key:
                config = {protocol.CONFIG: ConfigRecord(notes["config"])}
                return RecordDict({**config, "arrays": protocol.pack(tensors)})
        answer = make()
        self._pay(f"{self._version}/{versions}", charge, key)
        tensors = protocol.read_tensors(answer) if answer.array_records else {}
        save_tensors(path, tensors, {"key": key, "config": dict(answer[protocol.CONFIG])})
        return answer

    def _pay(self, name: str, charge: Charge, key: str) -> None:
        ledger, privacy = Ledger.read(self._folder), self._privacy
        assert privacy.epsilon and privacy.delta and privacy.unit
        if name not in ledger.runs:
            if any(run.startswith(f"{self._version}/") for run in ledger.runs) and not self._renews:
                raise BadInputError(
                    "the organizer has begun the run anew, as it does when a site's data changes, "
                    "and that spends a new budget; to grant one, give this command with --update"
                )
            check_caps(Ledger(runs=ledger.runs | {name: Spending.whole(privacy)}), self._caps)
            self._renews = False
        run = ledger.runs.setdefault(name, Spending(unit=privacy.unit))
        if run.latest == key:  # it was paid for, and the site was stopped before it could be sent
            return
        run.add(charge)
        run.latest = key
        if (
            Ledger(runs={name: run}).epsilon(privacy.unit, privacy.delta)
            > privacy.epsilon * ROUNDING
        ):
            raise beyond(f"more than epsilon {privacy.epsilon:g}")
        check_caps(ledger, self._caps, "the next answer")
        ledger.write(self._folder)


def _digest(content: RecordDict) -> str:
    found = hashlib.sha256(repr(sorted(content.config_records[protocol.CONFIG].items())).encode())
    tensors = protocol.read_tensors(content) if content.array_records else {}
    return f"{found.hexdigest()[:32]}{checksum(tensors):08x}"
