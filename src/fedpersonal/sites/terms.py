"""What the organizer asks of every site, as each invitation states it."""

import os
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Self

from fedpersonal.config.experiment import Experiment
from fedpersonal.config.own import OwnSettings
from fedpersonal.errors import BadInputError
from fedpersonal.fitting import recipes
from fedpersonal.fitting.api import encoder_keys, overrides_of
from fedpersonal.fitting.recipes import Keys, Outline
from fedpersonal.fitting.update import Arguments
from fedpersonal.privacy.settings import PrivacySettings
from fedpersonal.schema import Role, Schema, Task, UserInfo

# No invitation may say what a site reads, or have it import a partitioner.
NOT_THE_ORGANIZERS = "path", "site", "codebook", "partitioner"


class Terms(Arguments):
    """`fit`'s columns and settings."""

    @classmethod
    def of(
        cls, columns: Keys, metric: str | None, settings: Sequence[str], encoder: str | None = None
    ) -> Self:
        first = overrides_of({"evaluation.metrics": [metric]} if metric else ())
        given = {key: value for key, value in columns.items() if value} | encoder_keys(encoder)
        return cls(columns=given, settings=[*first, *settings])

    @property
    def names_networks(self) -> bool:
        return recipes.names_networks(self.settings)

    @property
    def privacy(self) -> PrivacySettings:
        """Sites add their own noise, from the system's source."""
        privacy = recipes.privacy_of(self.settings)
        if privacy.seeded or privacy.noised_by == "server":
            key = "seeded" if privacy.seeded else "noised_by"
            raise BadInputError(f"privacy.{key}: each site draws its own noise; remove the setting")
        return privacy.model_copy(update={"noised_by": "nodes"}) if privacy.epsilon else privacy

    def with_selected(self, selected: Keys, privacy: PrivacySettings) -> Self:
        columns, settings = recipes.with_selected(self.columns, self.settings, selected, privacy)
        return self.model_copy(update={"columns": columns, "settings": settings})

    def dataset(self, networks: bool, kind: str = "table") -> Keys:
        """Of data that is nowhere, as the organizer's is."""
        keys = recipes.dataset_keys(self.columns, self.settings, networks, kind)
        for key in (key for key in NOT_THE_ORGANIZERS if key in keys):
            raise BadInputError(f"dataset.{key}: the organizer cannot set it for the sites")
        return keys | {"path": os.devnull}

    def own_settings(self, networks: bool, kind: str = "table", **changes: Any) -> OwnSettings:
        return recipes.own_settings(self.dataset(networks, kind) | changes)

    def experiment(self, outline: Outline) -> Experiment:
        networks = self.names_networks or recipes.needs_networks(outline)
        keys = self.own_settings(networks, outline.kind).model_dump(exclude_unset=True)
        settings = self.settings + ["privacy.noised_by=nodes"] * bool(self.privacy.epsilon)
        experiment = recipes.experiment_for(outline, keys, settings, networks)
        runtime = experiment.runtime
        refused = {
            "seeds: a run among sites has one seed": len(experiment.seeds) > 1,
            "save_personal_models: models stay at the sites": experiment.save_personal_models,
            "runtime.min_nodes: a run waits for all of its --sites": runtime.min_nodes,
            "runtime.address: a run among sites uses no Ray": runtime.address,
            "methods: a site cannot count what its samples tell": self.privacy.epsilon
            and any(method.shares_samples for method in experiment.methods),
        }
        for reason in (reason for reason, applies in refused.items() if applies):
            raise BadInputError(f"{reason}; remove the setting")
        return experiment

    def possible(self, kind: str) -> list[Experiment]:
        """All that may be run on data of this kind. Any second is for a table of many classes."""
        task = Task.LAST_TOKEN if kind == "tokens" else Task.CLASSIFICATION
        users = [UserInfo("", Role.TRAINING, recipes.MIN_GP_ROWS, 1)]
        found = [self.experiment(Outline(kind, Schema(task, (1,), 2), users))]
        many = Outline(kind, Schema(task, (1,), recipes.MAX_MIXED_CLASSES + 1), users)
        if kind == "table":
            with suppress(BadInputError):  # the settings name a method that it would not have
                found.append(self.experiment(many))
        return found

    def check(self) -> list[Experiment]:
        """Before any site is asked. Without a label, the data may be tokens or images."""
        if self.own_settings(self.names_networks).label:
            return self.possible("table")
        with suppress(BadInputError):
            return self.possible("images")
        return self.possible("tokens")
