"""`pl`, and the client half that every method with a kept model builds on."""

import copy
from typing import ClassVar, Generic, TypeVar

from torch import nn

from fedpersonal.config.personal import AloneSettings, PersonalSettings, TrainedSettings
from fedpersonal.core.examples import Examples
from fedpersonal.core.learner import Tensors
from fedpersonal.core.personal import PersonalTrainer, Recipe
from fedpersonal.schema import Schema

S = TypeVar("S", bound=PersonalSettings)
T = TypeVar("T", bound=TrainedSettings)
A = TypeVar("A", bound=AloneSettings)


class PersonalMethod(Generic[S]):
    """It is handed train and validation rows, never test rows."""

    # False where the validation rows are needed to stop on.
    refits: ClassVar[bool] = True

    def __init__(self, settings: S, network: nn.Module, schema: Schema) -> None:
        self.settings, self.schema, self._template = settings, schema, network

    def train(
        self, shared: Tensors, own: Examples, validation: Examples, borrowed: Examples | None
    ) -> Tensors:
        """What the user keeps."""
        return {}

    def model(self, shared: Tensors, kept: Tensors) -> nn.Module:
        network, weights = copy.deepcopy(self._template), shared | kept
        network.load_state_dict({name: weights[name] for name in network.state_dict()})
        return network


class Trained(PersonalMethod[T]):
    refits = False

    def trainer(self, network: nn.Module, validation: Examples) -> PersonalTrainer:
        settings = self.settings
        recipe = Recipe(settings.batch_size, settings.dropout)
        return PersonalTrainer(network, self.schema, recipe, validation)


class Alone(Trained[A]):
    def train(
        self, shared: Tensors, own: Examples, validation: Examples, borrowed: Examples | None
    ) -> Tensors:
        settings, network = self.settings, self.model(shared, {})
        trainer = self.trainer(network, validation)
        trainer.train(own, settings.warm_steps, settings.rate)
        if borrowed is None:
            trainer.train(own, settings.joint_steps, settings.rate)
        else:
            self.train_jointly(trainer, own, borrowed)
        trainer.train(own, settings.closing_steps, settings.closing_rate)
        return network.state_dict()

    def train_jointly(self, trainer: PersonalTrainer, own: Examples, borrowed: Examples) -> None:
        raise ValueError(f"`{self.settings.name}` borrows nothing")
