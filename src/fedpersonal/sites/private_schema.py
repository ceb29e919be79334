"""How sites agree on a schema under privacy: by their headers and by noisy histograms."""

import math
from collections import Counter
from collections.abc import Mapping
from typing import Any

from flwr.app import RecordDict
from pydantic import ValidationError

from fedpersonal import protocol
from fedpersonal.config.own import OwnSettings
from fedpersonal.datasets.own.private.counts import Counts, Histogram, clean_counts, noisy_counts
from fedpersonal.datasets.own.private.selection import select, with_schema_share
from fedpersonal.datasets.own.sites.agreement import alike
from fedpersonal.datasets.own.source import Header, Source
from fedpersonal.datasets.own.splits import Split
from fedpersonal.datasets.own.table import key
from fedpersonal.errors import BadInputError, RunFailedError
from fedpersonal.privacy.budget import schema_round
from fedpersonal.privacy.ledger import Charge
from fedpersonal.privacy.noise import Noise
from fedpersonal.privacy.settings import PrivacySettings
from fedpersonal.sites import messages
from fedpersonal.sites.budget import SiteBudget
from fedpersonal.sites.grid import SitesGrid
from fedpersonal.sites.messages import Counted, Counting, PrivateSummary


def counted(
    content: RecordDict,
    source: Source,
    splits: dict[str, Split],
    privacy: PrivacySettings,
    budget: SiteBudget,
) -> RecordDict:
    """At a site. It works the noise out for itself."""
    asked = protocol.read_body(content, Counting)
    shared = privacy.model_copy(update={"schema_share": asked.share})
    multiplier, delta = schema_round(shared, asked.rounds)

    def make() -> RecordDict:
        clean = clean_counts(source, splits, str(privacy.unit), asked.histograms)
        counts = noisy_counts(clean, asked.histograms, multiplier, delta, Noise())
        return protocol.write(Counted(counts=counts))

    charge = Charge(what="the schema", noise_multiplier=multiplier, delta=delta)
    return budget.answer(asked.data_hash, charge, content, make, lasts=True)


def agreed_header(summaries: Mapping[str, str]) -> tuple[Header, int]:
    """With the number of all users. A column that a site lacks counts as missing there."""
    parsed = {site: _parsed(site, text) for site, text in sorted(summaries.items())}
    headers = {site: own.header for site, own in parsed.items()}
    for what, tell, remedy in (
        ("the data", lambda own: own.kind, "give all one kind"),
        ("an image's size", lambda own: own.shape, "give all one size"),
        ("a time", lambda own: "a date" if own.times_are_dates else "a number", "write it alike"),
    ):
        alike({site: tell(own) for site, own in headers.items()}, what, remedy)
    inputs = {key(name): name for own in reversed(headers.values()) for name in own.inputs}
    changes = {"inputs": [inputs[column] for column in sorted(inputs)]}
    first = next(iter(headers.values()))
    return first.model_copy(update=changes), sum(own.users for own in parsed.values())


def _parsed(site: str, text: str) -> PrivateSummary:
    try:
        return PrivateSummary.model_validate_json(text)
    except ValidationError:
        raise BadInputError(
            f"the summary of the site `{site}` is not that of a private run"
        ) from None


def select_among(
    grid: SitesGrid,
    data_hash: str,
    header: Header,
    users: int,
    settings: OwnSettings,
    privacy: PrivacySettings,
) -> tuple[dict[str, Any], PrivacySettings]:
    """The keys that make `dataset.declared` whole, and the settings with their share."""
    copies = len(grid.sites)  # of the noise
    privacy = with_schema_share(privacy, header, settings, max(int(users / math.sqrt(copies)), 1))
    if not (share := privacy.schema_share):
        return {}, privacy

    def ask(rounds: int, asked: list[Histogram]) -> tuple[Counts, float]:
        body = Counting(data_hash=data_hash, share=share, rounds=rounds, histograms=asked)
        contents = dict.fromkeys(grid.sites, protocol.write(body))
        totals = [Counter[str]() for _ in asked]
        for site, answer in grid.ask(messages.COUNTING, contents, Counted).items():
            if len(answer.counts) != len(asked):
                raise RunFailedError(f"the site `{site}`: its counts are not those asked for")
            for total, own in zip(totals, answer.counts, strict=True):
                total.update(own)
        noise = schema_round(privacy, rounds)[0] * math.sqrt(copies)
        return [dict(total) for total in totals], noise

    return select(header, settings, ask), privacy
