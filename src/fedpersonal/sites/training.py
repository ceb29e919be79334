"""The organizer's part: agreeing on the data, running `fit`'s trials, and handing them out."""

from pathlib import Path

from flwr.app import RecordDict

from fedpersonal import protocol, records
from fedpersonal.config.experiment import Experiment
from fedpersonal.config.files import overridden, parse_experiment
from fedpersonal.core.devices import using_threads
from fedpersonal.core.tensors import Tensors, with_prefix
from fedpersonal.datasets.own.codebook import Codebook
from fedpersonal.datasets.own.declared import declared_codebook
from fedpersonal.datasets.own.sites import SiteSummary, agree
from fedpersonal.datasets.own.summary import summary_of_codebook
from fedpersonal.errors import BadInputError, RunFailedError
from fedpersonal.experiments.folder import RunFolder, locked
from fedpersonal.experiments.own_data import write_codebook
from fedpersonal.experiments.runner import open_trial, run_trials
from fedpersonal.experiments.swap import files_of_run
from fedpersonal.experiments.terminal import announce_step
from fedpersonal.fitting import recipes
from fedpersonal.fitting.blending import Blending, blend_file
from fedpersonal.fitting.recipes import Outline
from fedpersonal.metrics import metrics_for
from fedpersonal.report.diagnostics import Diagnostics
from fedpersonal.report.sites import SiteRecord, SiteRecords
from fedpersonal.sites import messages
from fedpersonal.sites.grid import OutOfStepError, SitesGrid
from fedpersonal.sites.messages import Agreement, Done, Outcome, Plan, Summary, Users
from fedpersonal.sites.private_schema import agreed_header, select_among
from fedpersonal.sites.terms import Terms
from fedpersonal.storage import digest, replace_file
from fedpersonal.terminal_text import harmless


def train(folder: Path, terms: Terms, grid: SitesGrid) -> None:
    """Until every site has its models. It resumes a run that is in the folder."""
    with locked(folder):
        while True:
            try:
                return _Training(folder, terms, grid).run()
            except OutOfStepError as error:
                print(f"{error}, so the sites agree again", flush=True)


def discard_run(folder: Path) -> None:
    (folder / records.MANIFEST).unlink(missing_ok=True)  # first, so that no half of it is resumed
    for name in files_of_run(folder):
        (folder / name).unlink()


class _Training:
    def __init__(self, folder: Path, terms: Terms, grid: SitesGrid) -> None:
        self._folder, self._terms, self._grid = folder, terms, grid
        announce_step("Waiting for every site's summary of its data")
        empty = RecordDict()
        self._summaries = grid.ask(messages.SUMMARY, dict.fromkeys(grid.sites, empty), Summary)
        self._networks = terms.names_networks
        self._data_hash = digest(repr([(s, own.version) for s, own in self._summaries.items()]))
        # With what private selection adds to them.
        self._whole_terms = terms
        self._book, self._notes = self._select() if terms.privacy.epsilon else self._agree()
        contents = {site: protocol.write(self._agreement(site)) for site in grid.sites}
        answers = grid.ask(messages.AGREEMENT, contents, Users)
        self._users = {site: answer.users for site, answer in answers.items()}

    def _agree(self) -> tuple[Codebook, list[str]]:
        parsed = {
            site: SiteSummary.parse(own.summary, site) for site, own in self._summaries.items()
        }
        first = next(iter(parsed.values()))
        kind = "table" if first.table else "images" if first.images else "tokens"
        book, notes = agree(parsed, self._terms.own_settings(self._networks, kind))
        if self._networks or not recipes.needs_networks(Outline(kind, book.data_schema, [])):
            return book, notes
        self._networks = True
        return agree(parsed, self._terms.own_settings(self._networks, kind))

    def _select(self) -> tuple[Codebook, list[str]]:
        terms = self._terms
        header, users = agreed_header({s: own.summary for s, own in self._summaries.items()})
        settings = terms.own_settings(self._networks, header.kind)
        found = select_among(self._grid, self._data_hash, header, users, settings, terms.privacy)
        terms = self._whole_terms = terms.with_selected(*found)
        book = declared_codebook(header, terms.own_settings(self._networks, header.kind))
        self._networks |= recipes.needs_networks(Outline(header.kind, book.data_schema, []))
        return declared_codebook(header, terms.own_settings(self._networks, header.kind)), []

    def _agreement(self, site: str) -> Agreement:
        version = self._summaries[site].version
        return Agreement(codebook=self._book, networks=self._networks, version=version)

    def run(self) -> None:
        everyone = [user for users in self._users.values() for user in users]
        if not (self._terms.privacy.epsilon or any(user.validation_rows for user in everyone)):
            grouped = self._terms.own_settings(self._networks, self._book.kind).group
            raise BadInputError(
                f"--group: no site has enough values of `{grouped}` to keep some for validation"
                if grouped
                else "no site has a user with three labelled rows; is --user right?"
            )
        planned = self._whole_terms.experiment(
            Outline(self._book.kind, self._book.data_schema, everyone)
        )
        metrics_for(self._book.task, planned.evaluation.metrics)
        # Only the sites score test rows, once they have their models.
        experiment = parse_experiment(overridden(planned.resolved(), ["evaluation.populations=[]"]))
        folder = self._open(experiment)
        layout = {"engine": records.SITES_ENGINE, "nodes": len(self._users)}
        with folder.running(layout), using_threads(experiment.runtime.threads or 1):
            self._describe()
            self._send_plan(planned, folder)
            if len(folder.manifest.trials) < len(experiment.trials):  # one may succeed this time
                blend_file(self._folder, experiment.seeds[0]).unlink(missing_ok=True)
            run_trials(experiment, folder, self._grid, candidates=True)
            self._record(self._hand_out(experiment, folder, sorted(u.id for u in everyone)))

    def _open(self, experiment: Experiment) -> RunFolder:
        data_hash, begun = self._data_hash, (self._folder / records.MANIFEST).exists()
        if not begun or records.read_manifest(self._folder).data_hash != data_hash:
            discard_run(self._folder)
            if begun:
                print("The sites or their data have changed, so training starts anew", flush=True)
        self._terms.write(self._folder)
        folder = RunFolder(self._folder, experiment, has_other_files=True)
        folder.check_data(data_hash)
        return folder

    def _describe(self) -> None:
        sites = ", ".join(f"{site} ({len(users):,})" for site, users in self._users.items())
        lines = summary_of_codebook(self._book, [("Users", f"at {sites}")], self._notes)
        write_codebook(self._folder, self._book.model_dump(mode="json"))
        replace_file(self._folder / records.UNDERSTOOD, "\n".join(lines) + "\n")
        print(*lines, sep="\n", flush=True)

    def _send_plan(self, experiment: Experiment, folder: RunFolder) -> None:
        keys = {key: own for key, own in experiment.resolved().items() if key != "dataset"}
        run, data_hash = folder.manifest.id, str(folder.manifest.data_hash)
        plans = {
            site: Plan(
                agreement=self._agreement(site), run=run, data_hash=data_hash, experiment=keys
            )
            for site in self._users
        }
        self._grid.ask(messages.PLAN, {s: protocol.write(p) for s, p in plans.items()}, Done)

    def _hand_out(
        self, experiment: Experiment, folder: RunFolder, users: list[str]
    ) -> dict[str, Done]:
        manifest, learned = folder.manifest, Tensors()
        if all(record.error for record in manifest.cells):
            raise RunFailedError("; ".join(str(record.error) for record in manifest.cells))
        announce_step("Blending the methods")
        blending = Blending(experiment, experiment.seeds[0], folder.path, manifest, self._grid)
        blending.make_candidates(users)
        learned |= with_prefix(f"{len(experiment.trials)}/", blending.shared)
        for trial in blending.trials:
            evaluation = open_trial(experiment, trial, folder.path, manifest.id, self._grid, True)
            learned |= with_prefix(f"{trial.number}/", evaluation.learned())
        announce_step("The sites make their users' models")
        trials = [
            record.model_copy(update={"unscored": {}, "unsaved": {}})
            for record in manifest.trials.values()
        ]
        outcome = Outcome(run=manifest.id, trials=trials, privacy=manifest.privacy)
        content = protocol.write(outcome, protocol.pack(learned))
        return self._grid.ask(messages.OUTCOME, dict.fromkeys(self._users, content), Done)

    def _record(self, answers: dict[str, Done]) -> None:
        sites, sums = {}, Diagnostics()
        for site, answer in answers.items():
            users, totals = self._users[site], answer.totals
            if answer.diagnostics and answer.diagnostics.fits(len(self._book.labels)):
                sums += answer.diagnostics
            elif answer.diagnostics:
                print(harmless(f"The figures of {site} do not fit the data, and are left out"))
                totals = None
            rows = sum(user.train_rows + user.validation_rows for user in users)
            rows *= not self._terms.privacy.epsilon  # they are not told
            sites[site] = SiteRecord(users=len(users), rows=rows, totals=totals)
        replace_file(self._folder / records.DIAGNOSTICS, sums.model_dump_json() + "\n")
        SiteRecords(sites=sites).write(self._folder)
