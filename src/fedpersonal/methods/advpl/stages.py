"""The stages in which a user trains its model, with or without borrowed rows."""

from collections.abc import Iterator
from typing import Annotated, ClassVar

from pydantic import Field

from fedpersonal.core.examples import Examples
from fedpersonal.core.tensors import Tensors
from fedpersonal.methods.advpl.trainer import Trainer
from fedpersonal.methods.base import Client
from fedpersonal.methods.exchange import (
    ExchangeMethod,
    WarmStartMethod,
)
from fedpersonal.settings import Count, Natural, Positive


class AdamTraining(ExchangeMethod):
    """Stages of Adam, each of which ends with the weights that did best on validation rows."""

    needs_head: ClassVar[bool] = True
    refits: ClassVar[bool] = False
    rounds_per_user: ClassVar[float] = 10
    tuned: ClassVar[tuple[str, ...]] = ("rate",)

    batch_size: Count = 64
    """The rows in one step."""
    rate: Positive = 0.03
    """Adam's learning rate, which falls to 0 in each stage."""
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.4
    """The dropout between the encoder and the head."""

    def trainer(self, client: Client) -> Trainer:
        return Trainer(client, self.batch_size, self.dropout)


class FineTuning(AdamTraining):
    tuned: ClassVar[tuple[str, ...]] = ("rate", "closing_rate")

    closing_steps: Natural = 40
    """The steps of the last stage, on the user's own rows."""
    closing_rate: Positive = 2e-3
    """The learning rate of that stage."""


class PL(FineTuning, WarmStartMethod):
    """AdvPL's stages and steps on the user's own rows alone. It is AdvPL's floor."""

    is_floor: ClassVar[bool] = True

    warm_steps: Natural = 20
    """The steps of the first stage, on the user's own rows."""
    joint_steps: Natural = 300
    """The steps of the main stage, on own and borrowed rows together."""

    def personalize(self, client: Client) -> Iterator[Tensors]:
        trainer, own = self.trainer(client), client.rows.all
        trainer.train_once(own, self.warm_steps, self.rate)
        if client.borrowed is None:
            trainer.train(own, self.joint_steps, self.rate)
        else:
            self.train_jointly(trainer, own, client.borrowed)
        trainer.train(own, self.closing_steps, self.closing_rate)
        yield trainer.weights

    def train_jointly(self, trainer: Trainer, own: Examples, borrowed: Examples) -> None:
        raise ValueError(f"`{self.name}` borrows nothing")
