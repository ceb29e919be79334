"""Importing what only an optional extra installs."""

import importlib
from types import ModuleType

from fedpersonal.errors import BadInputError


def import_extra(module: str, extra: str, needed_by: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise BadInputError(
            f"{needed_by} needs an extra: pip install 'fedpersonal[{extra}]'"
        ) from None
