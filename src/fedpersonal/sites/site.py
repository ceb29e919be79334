"""A site: its rows as they were read once, and its answers to the organizer."""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from functools import partial
from logging import getLogger
from pathlib import Path
from shutil import rmtree

from flwr.app import Context, Message, RecordDict
from flwr.clientapp import ClientApp

from fedpersonal import protocol, records
from fedpersonal.clients import secure_sums
from fedpersonal.clients.consent import RECORD, Consent
from fedpersonal.clients.node_factory import node_of
from fedpersonal.config.experiment import Experiment, RuntimeSettings
from fedpersonal.config.files import parse_experiment
from fedpersonal.config.own import OwnSettings
from fedpersonal.core.devices import using_threads
from fedpersonal.datasets.own import coded_as_agreed, reading_anew, split_source
from fedpersonal.datasets.own.dataset import OwnDataset
from fedpersonal.datasets.own.sites import summarize
from fedpersonal.errors import BadInputError, describe, one_line
from fedpersonal.pretrained.hub import locate
from fedpersonal.privacy.ledger import Ledger, Spending
from fedpersonal.registry import check_allowed
from fedpersonal.report.diagnostics import read_diagnostics
from fedpersonal.report.fit.sites import totals_of
from fedpersonal.report.results import read_results
from fedpersonal.secure_sums import wire
from fedpersonal.sites import messages
from fedpersonal.sites.boundary import Boundary, beyond, check_privacy, disguised, pseudonyms
from fedpersonal.sites.budget import SiteBudget, charge_of, check_caps
from fedpersonal.sites.choices import Choices
from fedpersonal.sites.finishing import finish
from fedpersonal.sites.folders import WORK
from fedpersonal.sites.messages import Agreement, Done, Outcome, Plan, PrivateSummary
from fedpersonal.sites.notice import notice, private_notice, sends
from fedpersonal.sites.private_schema import counted
from fedpersonal.sites.terms import Terms
from fedpersonal.storage import digest, replace_file, writing

logger = getLogger("fedpersonal")

PLAN, ERRORS = f"{WORK}/plan.json", "errors.txt"
MAX_ERRORS_SHOWN = 20


class SiteStopped(BaseException):
    """It ends the site's loop, which would answer an Exception and go on. It has a `__cause__`."""


class _OutOfStep(Exception):
    pass


class SiteData:
    """A site's rows and their summary. Making it writes nothing and connects to nobody."""

    def __init__(self, name: str, terms: Terms, choices: Choices) -> None:
        self.name, self._terms, self.choices = name, terms, choices
        self.runtime = RuntimeSettings.parse(choices.runtime | {"engine": "inline"}, "runtime")
        self.privacy = terms.privacy
        check_caps(Ledger(runs={"": Spending.whole(self.privacy)}), choices.caps)
        if self.privacy.epsilon and choices.scores:
            raise BadInputError(
                "--share-scores: test scores get no noise; remove it in a private run"
            )
        with choices.importing(), reading_anew():
            seed = terms.check()[0].seeds[0]
            settings = self._settings(terms.names_networks, "table")
            self._source, self._splits = split_source(settings, seed)
            self.summary = (
                PrivateSummary(header=self._source.header, users=len(self._splits))
                if self.privacy.epsilon
                else summarize(settings, seed)
            )
            self.possible = terms.possible(self._source.kind)
            for imported in self.possible[0].imports:
                check_allowed(imported)
        self.seed, own = seed, settings.model_dump_json(exclude={"path"})
        self.digest = digest(self._source.data_hash + own)

    def download_encoder(self) -> None:
        """Before connecting, so that the other sites do not wait for it."""
        if encoder := self._settings(False, self._source.kind).chosen_encoder:
            locate(encoder.name, encoder.revision)

    def notice(self) -> str:
        if isinstance(self.summary, PrivateSummary):
            settings = self._settings(False, self._source.kind)
            return private_notice(self.name, self.summary, settings, self.possible, self.choices)
        return notice(self.name, self.summary, self.possible, self.choices)

    def counted(self, content: RecordDict, budget: SiteBudget) -> RecordDict:
        return counted(content, self._source, self._splits, self.privacy, budget)

    def coded(self, agreement: Agreement, folder: Path) -> OwnDataset:
        own = self._settings(agreement.networks, self._source.kind)
        settings = own.model_copy(update={"codebook": str(folder / records.CODEBOOK)})
        return coded_as_agreed(self._source, self._splits, settings, agreement.codebook)

    def experiment(self, plan: Plan, dataset: OwnDataset) -> Experiment:
        """The plan's, unless more would leave the site than it was told."""
        stacks = self.possible[-1 if plan.agreement.networks else 0].runtime.stack_users
        runtime = self.runtime.model_dump() | {"stack_users": stacks}
        own = {"dataset": dataset.settings.model_dump(), "runtime": runtime}
        experiment = parse_experiment(plan.experiment | own)
        told = [(m.name, sends(m)) for each in self.possible for m in each.methods]
        for method in (m for m in experiment.methods if (m.name, sends(m)) not in told):
            raise beyond(f"the method `{method.label}`")
        if experiment.seeds != [self.seed] or experiment.sweep:
            raise beyond("other seeds or a sweep")
        check_privacy(experiment.privacy, self.possible[0].privacy)
        return experiment

    def _settings(self, networks: bool, kind: str) -> OwnSettings:
        own = self.choices.dataset(self._terms.own_settings(networks, kind).drop)
        return self._terms.own_settings(networks, kind, site=self.name, **own)


class Site:
    """`version` names the data to the organizer. `has_models` is of the run that was planned.

    If it `renews`, it grants a new privacy budget to a run that the organizer has begun anew.
    """

    def __init__(self, data: SiteData, folder: Path, version: str, renews: bool = False) -> None:
        self._data, self._folder, self._version = data, folder, version
        self._budget = SiteBudget(folder, version, data.privacy, data.choices.caps, renews)
        self._plan: Plan | None = None
        self._coded: tuple[Agreement, OwnDataset] | None = None
        self._failure: Exception | None = None
        self._errors = set[str]()
        self.has_models, self.app = False, ClientApp()
        answers: dict[str, Callable[[Message], RecordDict]] = {
            messages.SUMMARY: self._summary,
            messages.COUNTING: self._counting,
            messages.AGREEMENT: self._agreement,
            messages.PLAN: self._planned,
            messages.OUTCOME: self._outcome,
            protocol.REGISTER: self._register,
            wire.MESSAGE_TYPE: self._secure_sum,
            **dict.fromkeys(protocol.MESSAGE_TYPES.values(), self._request),
        }
        self._answers = answers
        for category, action in (message_type.split(".") for message_type in answers):
            getattr(self.app, category)(action)(self._answer)
        if (path := folder / PLAN).exists():
            with records.reading(path):
                plan = Plan.model_validate_json(path.read_bytes())
            with data.choices.importing():
                self._follow(plan)

    def _answer(self, message: Message, context: Context) -> Message:
        if self._failure:  # the organizer has been told
            raise SiteStopped from self._failure
        try:
            with self._data.choices.importing(), using_threads(self._data.runtime.threads or 1):
                content = self._answers[message.metadata.message_type](message)
        except _OutOfStep:
            content = protocol.write(messages.OutOfStep())
        except Exception as error:
            self._failure = error
            with suppress(OSError):
                self._log(describe(error))
            kind = "Error" if self._data.privacy.epsilon else type(error).__name__
            content = protocol.write(messages.Stopped(kind=kind))
        return Message(content, reply_to=message)

    def _summary(self, message: Message) -> RecordDict:
        summary = self._data.summary.model_dump_json()
        return protocol.write(messages.Summary(summary=summary, version=self._version))

    def _counting(self, message: Message) -> RecordDict:
        if not self._data.privacy.epsilon:
            raise beyond("histograms")
        return self._data.counted(message.content, self._budget)

    def _agreement(self, message: Message) -> RecordDict:
        dataset = self._dataset(protocol.read_body(message.content, Agreement))
        users = disguised(pseudonyms(self._data.name, dataset), bool(self._data.privacy.epsilon))
        return protocol.write(messages.Users(users=users))

    def _dataset(self, agreement: Agreement) -> OwnDataset:
        if agreement.version != self._version:
            raise _OutOfStep
        if not self._coded or self._coded[0] != agreement:
            self._coded = agreement, self._data.coded(agreement, self._folder)
        return self._coded[1]

    def _planned(self, message: Message) -> RecordDict:
        plan = protocol.read_body(message.content, Plan)
        if plan != self._plan:
            self._follow(plan)
            (self._folder / PLAN).unlink(missing_ok=True)
            rmtree(self._folder / WORK, ignore_errors=True)
            replace_file(self._folder / PLAN, plan.model_dump_json())
            labels = ", ".join(method.label for method in self._experiment.methods)
            print(f"All sites have agreed on their data. Training: {labels}", flush=True)
        return protocol.write(Done())

    def _follow(self, plan: Plan) -> None:
        data, dataset = self._data, self._dataset(plan.agreement)
        experiment = data.experiment(plan, dataset)
        cap = data.choices.samples * any(method.shares_samples for method in experiment.methods)
        node = replace(
            node_of(dataset, experiment.trials[0].job),
            folder=self._folder / WORK,
            consent=Consent(cap, self._folder / RECORD),
        )
        self._boundary = Boundary(
            node, pseudonyms(data.name, dataset), experiment, self._keep_error
        )
        self._plan, self._experiment = plan, experiment
        has_fit = (self._folder / records.MANIFEST).exists()
        self.has_models = has_fit and records.read_manifest(self._folder).id == plan.run

    @property
    def _following(self) -> Plan:
        if not self._plan:
            raise _OutOfStep
        return self._plan

    def _register(self, message: Message) -> RecordDict:
        data_hash = self._following.data_hash
        return self._boundary.register(data_hash)

    def _request(self, message: Message) -> RecordDict:
        if _about(message).get("run", "").partition("/")[0] != self._following.run:
            raise _OutOfStep
        reply, charge = (
            partial(self._boundary.reply, message.metadata.message_type, message.content),
            None,
        )
        request = protocol.read_body(message.content, protocol.Request)
        if self._data.privacy.epsilon:
            charge = charge_of(request, self._boundary.node.schema)
        versions = self._following.data_hash
        plain = self._budget.answer(versions, charge, message.content, reply) if charge else reply()
        return secure_sums.conceal(self._boundary.node, request, message.content, plain)

    def _secure_sum(self, message: Message) -> RecordDict:
        step = protocol.read_body(message.content, wire.SumRequest)
        if step.run.partition("/")[0] != self._following.run:
            raise _OutOfStep
        return secure_sums.answer_step(self._boundary.node, message.content)

    def _outcome(self, message: Message) -> RecordDict:
        outcome, plan = protocol.read_body(message.content, Outcome), self._following
        if outcome.run != plan.run:
            raise _OutOfStep
        if not self.has_models:
            learned = protocol.by_number(protocol.read_tensors(message.content))
            dataset = self._dataset(plan.agreement)
            finish(self._folder, self._experiment, dataset, self._boundary, outcome, learned)
            self.has_models = True
            print("This site's models are whole, and can be used", flush=True)
        if not self._data.choices.scores:
            return protocol.write(Done())
        totals = totals_of(read_results(self._folder))
        return protocol.write(Done(totals=totals, diagnostics=read_diagnostics(self._folder)))

    def _keep_error(self, text: str) -> None:
        if text not in self._errors:
            self._errors.add(text)
            self._log(text)
            if len(self._errors) <= MAX_ERRORS_SHOWN:
                logger.warning("%s (only its kind is sent; %s has all)", one_line(text), ERRORS)

    def _log(self, text: str) -> None:
        now = datetime.now().astimezone().isoformat(timespec="seconds")
        with writing(path := self._folder / ERRORS), path.open("a", encoding="utf-8") as file:
            file.write(f"{now} {text}\n")


def kind_of(message: Message) -> str:
    """For the site's log of messages."""
    about = _about(message)
    action = message.metadata.message_type.partition(".")[2]
    return f"{about['label']}: {about['task']}" if about else action


def _about(message: Message) -> dict[str, str]:
    """Of a method's request. It is read as plain JSON, which imports nothing."""
    with suppress(KeyError, TypeError, ValueError):
        keys = json.loads(protocol.body_text(message.content, protocol.Request))
        found = {"run": keys["run"], "task": keys["task"], "label": keys["method"]["label"]}
        return {key: one_line(str(value)) for key, value in found.items()}
    return {}
