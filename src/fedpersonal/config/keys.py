"""Dotted keys, as `--set` and `sweep` write them."""

from typing import Any

from fedpersonal.errors import BadInputError
from fedpersonal.settings import listed, nearest


def last_part(key: str) -> str:
    return key.rpartition(".")[2]


def method_label(key: str) -> str | None:
    """The LABEL of `methods.LABEL.KEY` or `methods.LABEL.start.KEY`. It may have dots too."""
    section, _, rest = key.partition(".")
    return rest.rpartition(".")[0].removesuffix(".start") if section == "methods" and rest else None


def assign(settings: dict[str, Any], key: str, value: Any) -> None:
    """Set one dotted key in settings that are not validated yet."""
    label = method_label(key)
    *sections, last = key.split(".")
    if key == "methods":
        # A bare label picks that method with the settings and sweep that it already has.
        known = _methods_by_label(settings)
        settings[key] = [
            known.get(entry, entry) if isinstance(entry, str) else entry for entry in listed(value)
        ]
        dropped = known.keys() - _methods_by_label(settings).keys()
        evaluation = settings.get("evaluation")
        if isinstance(evaluation, dict) and evaluation.get("against"):
            against = listed(evaluation["against"])
            evaluation["against"] = [label for label in against if str(label) not in dropped]
        sweep = settings.get("sweep")
        if isinstance(sweep, dict):
            settings["sweep"] = {
                swept: values
                for swept, values in sweep.items()
                if method_label(str(swept)) not in dropped
            }
    elif label is not None:
        known = _methods_by_label(settings)
        if not label or not known:
            raise BadInputError(f"{key}: write methods.LABEL.KEY, for a method under `methods`")
        if label not in known:
            raise BadInputError(f"{key}: no method is called `{label}`; {nearest(label, known)}")
        of_start = key == f"methods.{label}.start.{last}"
        (_section(known[label], "start", key) if of_start else known[label])[last] = value
    elif sections[:1] == ["sweep"]:
        _section(settings, "sweep", key)[key.removeprefix("sweep.")] = value
    else:
        for section in sections:
            settings = _section(settings, section, key)
        settings[last] = value


def first_difference(there: Any, here: Any, key: str = "") -> str | None:
    if not (isinstance(there, dict) and isinstance(here, dict)):
        return None if there == here else f"{key} is {there} there and {here} here"
    found = (
        first_difference(there.get(part), here.get(part), f"{key}.{part}".lstrip("."))
        for part in there | here
    )
    return next(filter(None, found), None)


def _spelt_out(entry: Any) -> Any:
    return {"name": entry} if isinstance(entry, str) else entry


def _section(settings: dict[str, Any], section: str, key: str) -> dict[str, Any]:
    found = settings[section] = _spelt_out(settings.get(section, {}))
    if not isinstance(found, dict):
        raise BadInputError(f"{key}: `{section}` is a value, with no keys of its own")
    return found


def _methods_by_label(settings: dict[str, Any]) -> dict[str, dict[str, Any]]:
    settings["methods"] = [_spelt_out(entry) for entry in listed(settings.get("methods", []))]
    return {
        str(entry.get("label") or entry.get("name")): entry
        for entry in settings["methods"]
        if isinstance(entry, dict)
    }
