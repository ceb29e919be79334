"""A method of someone's own, whose errors and notes quote a site's file."""

from pathlib import Path

from fedpersonal.methods import Call, Skip, task
from fedpersonal.methods.ridge import Ridge


class Quoting(Ridge):
    """It fails for a user who has a colour that is not in the codebook."""

    file: str

    def _check(self, rows, kind):
        if not rows.inputs[:, :2].any(1).all():
            colours = [line.split(",")[2] for line in Path(self.file).read_text().splitlines()]
            raise kind(f"cannot use {min(colours[1:], key=colours.count)!r}")

    def exchange(self, federation, users, shared):
        for user, result in zip(
            users, federation.call("look", list(map(Call, users))), strict=True
        ):
            federation.record(user).notes.append(result.note)

    @task("look")
    def look(self, client, payload):
        self._check(client.rows.all, Skip)
        return {}

    def personalize_all(self, cohort):
        for rows in cohort.train:
            self._check(rows, ValueError)
        return super().personalize_all(cohort)
