"""What a reader must know before trusting a run's tables."""

from fedpersonal.errors import NO_ROWS, UNDEFINED
from fedpersonal.records import NOT_RUN, UNDERSTOOD
from fedpersonal.report.results import Results


def problems(results: Results) -> list[str]:
    manifest, notes = results.manifest, []
    told = (NO_ROWS, UNDEFINED) if (results.folder / UNDERSTOOD).exists() else ()
    reasons = (each for trial in manifest.cells for each in trial.unscored.items())
    if told and (users := {user for user, why in reasons if why.endswith(UNDEFINED)}):
        notes.append(
            f"{manifest.cells[0].metrics[0].title} is undefined on the test rows of {len(users):,} "
            "user(s), so the means over users leave them out."
        )
    if len(manifest.cells) < manifest.planned_cells:
        notes.append(
            f"This run is not complete: {len(manifest.cells)} of {manifest.planned_cells} trials "
            f"are done. {manifest.error or ''}".strip()
        )
    notes += [
        f"Left out, because it {'failed' if trial.retry else 'diverged'}: {trial.error}"
        if trial.stacking != NOT_RUN
        else f"Left out: {trial.error}"
        for trial in manifest.cells
        if trial.error
    ]
    for row in results.rows:
        lines = [line for trial in row.trials for line in trial.history]
        counts = {
            "failed in rounds": sum(len(line.failed) for line in lines),
            "skipped in rounds": sum(len(line.skipped) for line in lines),
            "not scored": sum(
                not why.endswith(told) for c in row.trials for why in c.record.unscored.values()
            ),
            "without a saved model": sum(len(trial.record.unsaved) for trial in row.trials),
        }
        if found := [f"{count} {what}" for what, count in counts.items() if count]:
            notes.append(
                f"Users of {row.name}: {', '.join(found)}. history.jsonl and run.json say why."
            )
        if idle := sum(not line.applied for line in lines):
            notes.append(f"Rounds of {row.name} that had no quorum and changed nothing: {idle}.")
    return notes
