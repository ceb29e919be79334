"""What a site decides for itself. No invitation or message can change it."""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fedpersonal.config.files import overridden
from fedpersonal.errors import BadInputError
from fedpersonal.fitting.fitted import OF_THE_FILE
from fedpersonal.privacy.settings import Unit
from fedpersonal.registry import importing_only
from fedpersonal.settings import listed

OWN_SETTINGS = *(f"dataset.{key}" for key in OF_THE_FILE), "runtime.device", "runtime.threads"


@dataclass(frozen=True)
class Choices:
    """`samples` is how many rows may ever leave, and `scores` whether its test figures may.

    `caps` has the largest epsilon that all of its runs together may reach, for a user or a row.
    """

    data: Path
    user: str | None = None
    drop: Sequence[str] = ()
    settings: Sequence[str] = ()
    samples: int = 0
    scores: bool = False
    imports: Sequence[str] = ()
    caps: dict[Unit, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not all(0 < cap < math.inf for cap in self.caps.values()):
            raise BadInputError("a cap on epsilon must be a number above 0")
        for setting in self.settings:
            if setting.partition("=")[0].strip() not in OWN_SETTINGS:
                raise BadInputError(
                    f"--set {setting}: the organizer sets that; a site can set only "
                    + ", ".join(OWN_SETTINGS)
                )

    def dataset(self, dropped: Sequence[str]) -> dict[str, Any]:
        """The site's own keys. The organizer has `dropped` some columns."""
        keys = {"path": str(self.data), "drop": [*dropped, *listed(self.drop)]}
        keys |= {"user": self.user} if self.user else {}
        return keys | self._section("dataset")

    @property
    def runtime(self) -> dict[str, Any]:
        return self._section("runtime")

    def importing(self) -> AbstractContextManager[None]:
        return importing_only(self.imports, "join with --imports ")

    def _section(self, name: str) -> dict[str, Any]:
        return dict(overridden({}, self.settings).get(name, {}))
