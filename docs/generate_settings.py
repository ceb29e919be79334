"""Writes settings.md from the schema: python docs/generate_settings.py

A key's meaning is the string literal under its field, in its own class or the nearest parent.
"""

import ast
import inspect
import json
import textwrap
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import cache
from itertools import pairwise
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, NamedTuple, Union, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from fedpersonal.config.experiment import (
    DATASET_SETTINGS,
    EvaluationSettings,
    Experiment,
    RuntimeSettings,
)
from fedpersonal.config.models import WIDTHS, EncoderSettings, ModelSettings
from fedpersonal.methods import Method
from fedpersonal.privacy.settings import PrivacySettings
from fedpersonal.registry import METHODS
from fedpersonal.strategies.schedule import Schedule

PAGE = Path(__file__).with_name("settings.md")
TYPES = {bool: "true or false", int: "integer", float: "number", str: "text", dict: "mapping"}
BOUNDS = {"gt": ">", "ge": "≥", "lt": "<", "le": "≤"}
HEADINGS = {"own": "Own data"}
# Fewer keys than this are quicker to read again than to look up.
MIN_SHARED_KEYS = 3

INTRODUCTION = """\
This page lists every key of an experiment's YAML file. [Your first experiment](first-experiment.md)
shows such a file, and [Overrides, sweeps and tuning](sweeps-and-tuning.md) shows how to vary it.
Where the default is empty, the key is unset, and its meaning says what happens then."""
DATA = """\
These keys go under `dataset`, beside its `name`. Each built-in data set has
[a card](../datasets/README.md), and you can [plug in another](extending.md#a-data-set)."""
NETWORK = "These keys go under `model`. [Networks](networks.md) describes the layers."
ALL_METHODS = """\
Each entry of `methods` is a name, or a mapping with a `name` and that method's keys.
[Methods](methods.md) and [AdvPL](advpl.md) have the update rules. The default rates were chosen on
validation data of CIFAR-100 or, for AdvPL, of Schonlau's commands, so
[tune them](sweeps-and-tuning.md#tuning) for other data. Every method takes these two keys."""
RUNTIME = """\
These keys go under `runtime`, and may differ when a run is resumed. Under `flwr run`, Flower lays
out the run, and only `device`, `stack_users`, `timeout`, `wait` and `min_nodes` apply."""
STRATEGIES = "They are not keys of an experiment. See [In your own Flower app](plug-ins.md)."


class Row(NamedTuple):
    key: str
    type: str
    default: str
    meaning: str


@cache
def own_docstrings(kind: type) -> dict[str, str]:
    """Of the fields that this very class declares."""
    (definition,) = ast.parse(inspect.getsource(kind)).body
    assert isinstance(definition, ast.ClassDef)
    found = {}
    for pair in pairwise(definition.body):
        match pair:
            case ast.AnnAssign(target=ast.Name(id=key)), ast.Expr(ast.Constant(str(text))):
                found[key] = " ".join(text.split())
    return found


def meaning(kind: type, key: str) -> str:
    ours = (parent for parent in kind.__mro__ if parent.__module__.startswith("fedpersonal."))
    return next(filter(None, (own_docstrings(parent).get(key) for parent in ours)), "")


def type_text(annotation: Any, constraints: Iterable[Any] = ()) -> str:
    origin, parts = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return type_text(parts[0], [*constraints, *parts[1:]])
    if origin in (Union, UnionType):
        return " or ".join(type_text(part, constraints) for part in parts if part is not NoneType)
    if origin is Literal:
        return in_words((str(p).lower() if isinstance(p, bool) else p for p in parts), "or")
    if origin is list:
        return f"list of {type_text(parts[0])}"
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return "name or mapping" if "name" in annotation.model_fields else "mapping"
    limits = [limit for each in constraints for limit in getattr(each, "metadata", [each])]
    bounds = [
        f"{sign} {getattr(limit, name):g}"
        for limit in limits
        for name, sign in BOUNDS.items()
        if hasattr(limit, name)
    ]
    return f"{TYPES.get(origin or annotation, 'any')} {', '.join(bounds)}".strip()


def default_text(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    value = field.default
    if isinstance(value, BaseModel):
        value = getattr(value, "name", None)
    if field.default_factory or value in (None, ""):
        return ""
    return f"`{value if isinstance(value, str) else json.dumps(value)}`"


def rows_of(kind: type[BaseModel], without: Collection[str] = ()) -> list[Row]:
    # Validators fill these in before the fields are checked.
    filled = {(Experiment, "model"), (ModelSettings, "name")}
    return [
        Row(
            f"`{key}`",
            type_text(field.annotation, field.metadata),
            "" if (kind, key) in filled else default_text(field),
            meaning(kind, key),
        )
        for key, field in kind.model_fields.items()
        if key not in without
    ]


def in_words(names: Iterable[str], conjunction: str = "and") -> str:
    *others, last = (f"`{name.strip('`')}`" for name in names)
    return f"{', '.join(others)} {conjunction} {last}" if others else last


def table(
    rows: Iterable[Iterable[str]], columns: Collection[str] = ("Key", "Type", "Default", "Meaning")
) -> str:
    lines = [columns, ["---"] * len(columns), *rows]
    return "\n".join(
        f"| {' | '.join(cell.replace('|', '&#124;') for cell in line)} |" for line in lines
    )


def paragraph(*sentences: str) -> str:
    text = " ".join(" ".join(sentences).split())
    return textwrap.fill(text, 100, break_on_hyphens=False, break_long_words=False)


def section(title: str, kind: type[BaseModel], note: str = "") -> list[str]:
    return [f"## {title}", paragraph(kind.__doc__ or "", note), table(rows_of(kind))]


def family(kinds: Mapping[str, type[BaseModel]], without: Collection[str]) -> Iterator[str]:
    """A subsection for each, which refers to an earlier one for the keys that the two share."""
    earlier: dict[str, list[Row]] = {}
    for name, kind in kinds.items():
        every = rows = rows_of(kind, without)
        sentences = [f"`name: {name}`."] * (name in HEADINGS) + [kind.__doc__ or ""]
        like = max(earlier, key=lambda other: len({*earlier[other]} & {*every}), default="")
        shared = [row for row in every if row in earlier.get(like, ())]
        if len(shared) >= MIN_SHARED_KEYS and name not in HEADINGS:
            rows, link = [row for row in every if row not in shared], f"[`{like}`](#{like})"
            if {row.key for row in earlier[like]} <= {row.key for row in every}:
                changes = ", with the changes and additions below" * bool(rows)
                sentences.append(f"It takes the keys of {link}{changes}.")
            else:
                sentences.append(f"It takes {in_words(row.key for row in shared)} as {link} does.")
        if networks := getattr(kind, "networks", ()):
            sentences.append(f"Its network is {in_words(networks, 'or')}, by default the first.")
        if tuned := getattr(kind, "tuned", ()):
            sentences.append(f"`fedpersonal tune` searches {in_words(tuned)}.")
        yield f"### {HEADINGS.get(name, f'`{name}`')}"
        yield paragraph(*sentences)
        if rows:
            yield table(rows)
        earlier[name] = every


def widths() -> str:
    keys = ["latent", "hidden", "channels", "convolutions", "layers"]
    rows = (
        [f"`{name}`", f"`{size}`", *(str(own.get(key, "")) for key in keys)]
        for name, sizes in WIDTHS.items()
        for size, own in sizes.items()
    )
    return table(rows, [f"`{key}`" for key in ("name", "size", *keys)])


def page() -> str:
    methods = {name: METHODS.load(name, "methods") for name in METHODS.built_in}
    name, *common = rows_of(Method)
    parts = [
        "# Settings",
        "<!-- Do not edit: docs/generate_settings.py writes this page from the schema. -->",
        INTRODUCTION,
        *section("The experiment", Experiment),
        *section("Evaluation", EvaluationSettings, "These keys go under `evaluation`."),
        *section("Privacy", PrivacySettings, "These keys go under `privacy`."),
        *section("Runtime", RuntimeSettings, RUNTIME),
        *section("Network", ModelSettings, NETWORK),
        "Each `size` stands for these values.",
        widths(),
        "## Data",
        DATA,
        *family(DATASET_SETTINGS, {"name"}),
        *section("Encoder", EncoderSettings, "These keys go under `dataset.encoder` of own data."),
        "## Methods",
        ALL_METHODS,
        table([name._replace(default="required"), *common]),
        *family(methods, Method.model_fields),
        *section("Strategy arguments", Schedule, STRATEGIES),
    ]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
