"""sites.json: who took part in a fit among sites, and the figures that each has allowed."""

import json
from pathlib import Path
from typing import Self

from pydantic import BaseModel

from fedpersonal import records
from fedpersonal.report.diagnostics import Mean
from fedpersonal.storage import FORMAT_VERSION, check_format, replace_file


class Totals(BaseModel):
    """Sums over a site's users: test `scores` by method and metric, and by floor who lost by it."""

    scores: dict[str, dict[str, Mean]]
    worse_off: dict[str, Mean]


class SiteRecord(BaseModel):
    """`rows` are those that were learned from, or 0 in a private run."""

    users: int
    rows: int
    totals: Totals | None


class SiteRecords(BaseModel):
    format: int = FORMAT_VERSION
    sites: dict[str, SiteRecord]

    @classmethod
    def read(cls, folder: Path) -> Self:
        with records.reading(path := folder / records.SITES):
            keys = dict(json.loads(path.read_bytes()))
            check_format(keys, path)
            return cls.model_validate(keys)

    def write(self, folder: Path) -> None:
        replace_file(folder / records.SITES, self.model_dump_json(indent=1) + "\n")
