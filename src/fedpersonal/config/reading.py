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


def read_experiment(file: Path | None, overrides: Sequence[str] = ()) -> Experiment:
    """Without a file, the demo. Every cell of the sweep is checked too."""
    settings = _overridden(_read_file(file or DEMO), overrides)
    dataset = settings.get("dataset")
    if file is None and (dataset.get("name") if isinstance(dataset, dict) else dataset) != "digits":
        demo = _read_file(DEMO)  # whose rates suit digits alone
        names = [method["name"] for method in demo["methods"]]
        settings = _overridden(demo | {"methods": names}, overrides)
    try:
        experiment = Experiment.parse(settings)
        experiment.cells  # noqa: B018
    except BadInputError as error:
        raise BadInputError(f"{file}: {error}" if file else str(error)) from None
    return experiment


def _overridden(settings: dict[str, Any], overrides: Sequence[str]) -> dict[str, Any]:
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals or not key.strip():
            raise BadInputError(f"--set {override}: write KEY=VALUE, such as rounds=5")
        assign(settings, key.strip(), _parse_yaml(text, f"--set {override}"))
        if isinstance(sweep := settings.get("sweep"), dict):
            sweep.pop(key.strip(), None)
    return settings


def split_overrides(text: str) -> list[str]:
    """Flower's run config has no lists, so `set` is one string: `rounds=5 seeds=[0, 1]`."""
    return [part for part in re.split(r"\s+(?=[A-Za-z_][\w.+-]*=)", text.strip()) if part]


def _read_file(file: Path) -> dict[str, Any]:
    try:
        content = file.read_bytes()
    except OSError as error:
        raise BadInputError(f"cannot read {file}: {error.strerror}") from None
    settings = _parse_yaml(content, str(file))
    if not isinstance(settings, dict):
        raise BadInputError(f"{file}: expected settings such as `dataset:` and `methods:`")
    return settings


def _parse_yaml(content: str | bytes, source: str) -> Any:
    try:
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


class _Loader(yaml.SafeLoader):
    """Safe YAML, in which `1e-3` is a number and a repeated key is an error."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    problem = f"`{key.value}` is given twice; keep one"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float",
    re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"),
    list("-+.0123456789"),
)
