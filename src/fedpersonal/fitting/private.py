"""What is particular to a private fit: its schema comes first, and its folder keeps a total."""

from itertools import count
from pathlib import Path

from fedpersonal import records
from fedpersonal.config.experiment import Experiment
from fedpersonal.config.files import read_experiment
from fedpersonal.config.own import OwnSettings
from fedpersonal.core.seeding import derive_seed
from fedpersonal.datasets.own import split_source
from fedpersonal.datasets.own.declared import declarations
from fedpersonal.datasets.own.limits import MAX_COLUMNS
from fedpersonal.datasets.own.private.counts import Counts, Histogram, clean_counts, noisy_counts
from fedpersonal.datasets.own.private.selection import select, undeclared, with_schema_share
from fedpersonal.errors import BadInputError
from fedpersonal.experiments.folder import RunFolder
from fedpersonal.experiments.swap import STAGING
from fedpersonal.fitting import recipes
from fedpersonal.fitting.recipes import Keys
from fedpersonal.fitting.update import Arguments, is_fit
from fedpersonal.privacy.budget import schema_round
from fedpersonal.privacy.ledger import LEDGER, Charge, Ledger, Spending
from fedpersonal.privacy.noise import Noise
from fedpersonal.privacy.settings import PrivacySettings
from fedpersonal.terminal_text import harmless, some


def plan_privately(path: str, arguments: Arguments, out: Path | None, update: bool) -> Experiment:
    """A fit that goes on has the schema that it began with, since a new one would cost again."""
    dataset, overrides = {"path": path, **arguments.columns}, arguments.settings
    privacy, seed = recipes.privacy_of(overrides), recipes.first_seed(overrides)
    settings = _own_settings(dataset, overrides)
    source, splits = split_source(settings, seed)
    if earlier := out and _begun(out, arguments, source.data_hash, update):
        assert isinstance(earlier.dataset, OwnSettings)
        selected, privacy = (
            earlier.dataset.model_dump(include={"declared", "task"}),
            earlier.privacy,
        )
    else:
        privacy, rounds = with_schema_share(privacy, source.header, settings, len(splits)), count()

        def ask(budgets: int, asked: list[Histogram]) -> tuple[Counts, float]:
            multiplier, delta = schema_round(privacy, budgets)
            own = derive_seed(seed, "privacy", "schema", next(rounds)) if privacy.seeded else None
            clean = clean_counts(source, splits, str(privacy.unit), asked)
            return noisy_counts(clean, asked, multiplier, delta, Noise(own)), multiplier

        selected = select(source.header, settings, ask) if privacy.schema_share else {}
    return recipes.plan(*recipes.with_selected(dataset, overrides, selected, privacy))


def check_privately(path: str, arguments: Arguments) -> list[str]:
    """What a fit would select. Showing what it would find would spend a budget."""
    overrides = arguments.settings
    settings = _own_settings({"path": path, **arguments.columns}, overrides)
    source, splits = split_source(settings, recipes.first_seed(overrides))
    privacy = with_schema_share(recipes.privacy_of(overrides), source.header, settings, len(splits))
    lacking = some(undeclared(source.header, settings), MAX_COLUMNS)
    lines = {
        "Users:": f"{len(splits):,}",
        "Declared:": some(list(declarations(source.header, settings)), MAX_COLUMNS) or "nothing",
        "Selected:": f"{lacking}, with {privacy.schema_share:.0%} of the budget"
        if lacking
        else "nothing",
        "Note:": "to see how the cells are read, check again without the privacy settings",
    }
    return [harmless(f"{heading:11} {text}") for heading, text in lines.items()]


def _own_settings(dataset: Keys, overrides: list[str]) -> OwnSettings:
    networks = recipes.names_networks(overrides)
    return recipes.own_settings(recipes.dataset_keys(dataset, overrides, networks, "table"))


def _begun(out: Path, arguments: Arguments, data_hash: str, update: bool) -> Experiment | None:
    for folder in (out, *[out / STAGING / out.resolve().name] * update):
        if not (folder / records.MANIFEST).exists():
            continue
        same = not (folder / records.ARGUMENTS).exists()  # it was cut off at its very start
        same |= _results_depend_on(Arguments.read(folder)) == _results_depend_on(arguments)
        manifest = records.read_manifest(folder)
        of_rows = (manifest.data_hash or "").partition("+")[0]  # without an encoder's revision
        if same and manifest.privacy and of_rows == data_hash:
            return read_experiment(folder / records.CONFIG)
        if not update:
            raise BadInputError(
                f"{out} holds a run with other data or settings; choose another folder"
                + ". To train it again, which spends a new budget, add --update" * is_fit(out)
            )
    return None


def _results_depend_on(arguments: Arguments) -> tuple[Keys, set[str]]:
    columns = {key: value for key, value in arguments.columns.items() if value}
    return columns, {each for each in arguments.settings if not each.startswith("runtime.")}


def keep_total(home: Path, folder: RunFolder, privacy: PrivacySettings, ended: bool) -> None:
    """In the fit's `home`, which an update's `folder` lies under. Until it has `ended`, a fit is
    charged its whole budget."""
    if not (privacy.epsilon or (home / LEDGER).exists()):
        return
    ledger = Ledger.read(home)
    if (home / records.MANIFEST).exists():
        earlier = records.read_manifest(home)
        ledger.runs.setdefault(earlier.id, _spending(earlier))
    own = _spending(folder.manifest) if ended else Spending.whole(privacy)
    ledger.runs[folder.manifest.id] = own
    for each in dict.fromkeys((home, folder.path)):
        ledger.write(each)


def _spending(manifest: records.Manifest) -> Spending:
    """Seeded noise protects nobody from one who knows the seed."""
    if not (record := manifest.privacy) or record.seeded:
        return Spending(unit=None)
    releases = [Charge.model_validate(each.model_dump()) for each in record.releases]
    return Spending(unit=record.unit, releases=releases)
