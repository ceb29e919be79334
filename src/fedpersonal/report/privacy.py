"""Who is protected from whom, in words."""

import math

from fedpersonal.privacy.budget import PrivacyRecord
from fedpersonal.privacy.ledger import LEDGER, TOTAL_DELTA, Ledger
from fedpersonal.privacy.settings import Unit
from fedpersonal.records import SELECTED
from fedpersonal.report.results import Results


def rounded_up(epsilon: float) -> str:
    return f"{math.ceil(epsilon * 100 - 1e-9) / 100:g}"


def privacy_notes(results: Results) -> list[str]:
    """The guarantee in two sentences, and then what lies outside it."""
    if (record := results.manifest.privacy) is None:
        return []
    notes = [f"{_from_others(record)} {_from_server(record)}" if record.releases else _NOTHING]
    notes += total_notes(Ledger.read(results.folder), record.unit)
    if any(trial.method == SELECTED for trial in results.manifest.cells):
        notes.append(_OF_A_FIT)
    elif record.simulated:
        notes.append(
            "This is a simulation. The users' scores, the tables made from them and the users' own "
            "models are the experimenter's view, and lie outside the guarantee."
        )
    elif record.releases:
        notes.append("The users' scores and their own models stay on their nodes.")
    if record.seeded:
        notes.append(
            "The noise is seeded, so whoever has the settings can take it out again. To publish a "
            "shared model of real people's data, run with `privacy.seeded: false`."
        )
    return notes


_NOTHING = "No method of this run sends anything, so it has spent none of its privacy budget."
_OF_A_FIT = (
    "The guarantee covers models/selected/shared.safetensors, the frozen file beside it, "
    "codebook.json and config.yaml. All else in this folder lies outside the guarantee: the users' "
    "own models and stored rows, the scores and this report. The number of users and the columns' "
    "names are taken to be public."
)


def total_notes(ledger: Ledger, unit: Unit, opening: str = "The") -> list[str]:
    if len(ledger.runs) < 2:
        return []
    runs = f"{opening} {len(ledger.runs)} runs of this folder together have"
    if math.isinf(epsilon := ledger.epsilon(unit)):
        return [f"{runs} no guarantee for a {unit}, as {LEDGER} shows."]
    return [f"{runs} epsilon {rounded_up(epsilon)} and delta {TOTAL_DELTA:g} for a {unit}."]


def _from_others(record: PrivacyRecord) -> str:
    what = "All of any one user's data" if record.unit == "user" else "Any one row of a user"
    others, but = "the other users, and from ", ""
    if record.secure_sums and record.colluders:
        others = f"any {record.colluders} of the other nodes together, and from "
    elif record.secure_sums:
        others = ""
        but = (
            "; a node knows its share of the noise, so this holds against other nodes only if "
            "`privacy.colluders` is 1 or more"
        )
    return (
        f"{what} is protected from {others}anyone who gets the shared models, with epsilon "
        f"{rounded_up(record.epsilon)} and delta {record.delta:g} for all methods of this run "
        f"together{but}."
    )


def _from_server(record: PrivacyRecord) -> str:
    if record.trusts_server:
        return "The server is trusted: it sees each node's sum before the noise."
    sees = "only the noisy sum over nodes" if record.secure_sums else "what nodes have noised"
    if (against := record.epsilon_against_server) is None:
        return (
            f"The server sees {sees}, but it knows whom it sampled, and against it the epsilon is "
            "too large to mean anything."
        )
    return f"Against the server, which sees {sees}, epsilon is {rounded_up(against)}."
