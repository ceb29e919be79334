"""Reading an experiment from a YAML file and KEY=VALUE overrides."""

import re
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import Any

import yaml

from fedpersonal.config.experiment import Experiment
from fedpersonal.config.keys import assign
from fedpersonal.errors import BadInputError

DEMO, REHEARSAL = (Path(__file__).with_name(f"{name}.yaml") for name in ("demo", "rehearsal"))
MAX_BYTES, MAX_VALUES, MAX_DEPTH = 2**20, 50_000, 32


def read_experiment(file: Path | None, overrides: Sequence[str] = ()) -> Experiment:
    """Without a file, the demo. Every trial of the sweep is checked too."""
    settings = overridden(_read_file(file or DEMO), overrides)
    dataset = settings.get("dataset")
    if file is None and (dataset.get("name") if isinstance(dataset, dict) else dataset) != "digits":
        demo = _read_file(DEMO)  # whose rates suit digits alone, and `nearest` reads no tokens
        names = [method["name"] for method in demo["methods"] if method["name"] != "nearest"]
        settings = overridden(demo | {"methods": names}, overrides)
    return parse_experiment(settings, file)


def parse_experiment(settings: dict[str, Any], file: Path | None = None) -> Experiment:
    try:
        experiment = Experiment.parse(settings)
        experiment.trials  # noqa: B018
    except BadInputError as error:
        raise BadInputError(f"{file}: {error}" if file else str(error)) from None
    return experiment


def overridden(settings: dict[str, Any], overrides: Sequence[str]) -> dict[str, Any]:
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals or not key.strip():
            raise BadInputError(f"--set {override}: write KEY=VALUE, such as rounds=5")
        assign(settings, key.strip(), parse_yaml(text, f"--set {override}"))
        if isinstance(sweep := settings.get("sweep"), dict):
            sweep.pop(key.strip(), None)
    return settings


def split_overrides(text: str) -> list[str]:
    """Flower's run config has no lists, so `set` is one string: `rounds=5 seeds=[0, 1]`."""
    return [part for part in re.split(r"\s+(?=[A-Za-z_][\w.:+-]*=)", text.strip()) if part]


def _read_file(file: Path) -> dict[str, Any]:
    try:
        with file.open("rb") as opened:
            content = opened.read(MAX_BYTES + 1)
    except OSError as error:
        raise BadInputError(f"cannot read {file}: {error.strerror}") from None
    if len(content) > MAX_BYTES:
        raise BadInputError(f"{file} is over the limit of {MAX_BYTES:,} bytes for settings")
    settings = parse_yaml(content, str(file))
    if not isinstance(settings, dict):
        raise BadInputError(f"{file}: expected settings such as `dataset:` and `methods:`")
    dataset = settings.get("dataset")
    if isinstance(dataset, dict) and isinstance(path := dataset.get("path"), str):
        dataset["path"] = str(file.parent / Path(path).expanduser())
    return settings


def parse_yaml(content: str | bytes, source: str) -> Any:
    try:
        _check_extent(content)
        return yaml.load(content, _Loader)
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        place = f", line {mark.line + 1}, column {mark.column + 1}" if mark else ""
        hint = "; indent with spaces, not tabs" if "'\\t'" in str(error.problem) else ""
        text = content if isinstance(content, str) else content.decode(errors="replace")
        if "\N{NO-BREAK SPACE}" in text:
            line = text.partition("\N{NO-BREAK SPACE}")[0].count("\n") + 1
            hint += f"; line {line} has a no-break space, where YAML needs a plain one"
        raise BadInputError(f"{source}{place}: {error.problem}{hint}") from None
    except yaml.reader.ReaderError as error:
        raise BadInputError(
            f"{source}: unreadable character at position {error.position}; save the file as UTF-8"
        ) from None
    except (ValueError, RecursionError) as error:
        raise BadInputError(f"{source}: cannot be read as settings: {error}") from None


def _check_extent(content: str | bytes) -> None:
    """Before anything is built: a few aliases can stand for billions of values."""
    values, opened, sizes = 0, list[tuple[str | None, int]](), dict[str | None, int]()
    for event in yaml.parse(content, _Loader):
        if isinstance(event, yaml.AliasEvent):
            endless = any(anchor == event.anchor for anchor, _ in opened)
            values += MAX_VALUES if endless else sizes.get(event.anchor, 1)
        elif isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, values))
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = opened.pop()
            sizes[anchor] = values - before
        values += 1
        if len(opened) > MAX_DEPTH or values > MAX_VALUES:
            problem = (
                f"settings may be nested {MAX_DEPTH} deep, and hold {MAX_VALUES:,} values "
                "with their aliases spelt out"
            )
            mark: Any = event.start_mark
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=mark)


class _Loader(yaml.SafeLoader):
    """Safe YAML, in which `1e-3` is a number, `010` is ten and a repeated key is an error."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    problem = f"`{key.value}` is given twice; keep one"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


def _whole_number(loader: _Loader, node: yaml.ScalarNode) -> int | str:
    """YAML 1.1 would read 010 as 8, and 1:30 as 90."""
    if re.fullmatch(r"[-+]?\d+", node.value):
        return int(node.value)
    return node.value if ":" in node.value else loader.construct_yaml_int(node)


_Loader.add_constructor("tag:yaml.org,2002:int", _whole_number)
_Loader.add_implicit_resolver("tag:yaml.org,2002:int", re.compile(r"0\d+$"), ["0"])
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float",
    re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"),
    list("-+.0123456789"),
)
