"""Methods that borrow samples: their selectors, and their training on both sets."""

from typing import TypeVar

from fedpersonal.clients.alone import Alone
from fedpersonal.config.personal import BorrowingSettings, NearSettings, SimilarSettings
from fedpersonal.core.examples import Examples
from fedpersonal.core.learner import Tensors
from fedpersonal.core.personal import Adversary, PersonalTrainer
from fedpersonal.models.autoencoders import (
    AutoEncoder,
    SequenceAutoEncoder,
    SnippetAutoEncoder,
    VectorAutoEncoder,
)
from fedpersonal.models.selectors import Discriminating, Indifferent, NearTheMean, Selector, Useful
from fedpersonal.schema import Schema

B = TypeVar("B", bound=BorrowingSettings)


class Borrowing(Alone[B]):
    @property
    def adversary(self) -> Adversary | None:
        return None

    def train_jointly(self, trainer: PersonalTrainer, own: Examples, borrowed: Examples) -> None:
        settings = self.settings
        trainer.train_jointly(
            own,
            borrowed,
            settings.joint_steps,
            settings.rate,
            own_share=settings.own_share,
            adversary=self.adversary,
            second_head=settings.name == "pl-multi",
        )

    def selector(self) -> Selector:
        """Not yet fitted."""
        settings = self.settings
        if isinstance(settings, NearSettings):
            return NearTheMean(self.schema, "cosine" if settings.name == "pl-cos" else "euclidean")
        if not isinstance(settings, SimilarSettings):
            return Indifferent()
        ours = settings.selector == "ours"
        autoencoder = _autoencoder(settings, self.schema)
        likeness = Discriminating(autoencoder, settings.code, settings.selector_steps, corrupt=ours)
        if settings.usefulness:
            return Useful(likeness, self.model(self._template.state_dict(), {}), self.schema.task)
        return likeness

    def fitted_selector(self, shared: Tensors, own: Examples, validation: Examples) -> Selector:
        selector = self.selector().to(own.inputs.device)
        selector.fit(own)
        if isinstance(selector, Useful):
            selector.network.load_state_dict(self.train(shared, own, validation, None))
        return selector


def _autoencoder(settings: SimilarSettings, schema: Schema) -> AutoEncoder:
    code, width = settings.code, settings.autoencoder_width
    if not schema.task.reads_tokens:
        return VectorAutoEncoder(schema, code, width, with_label=settings.selector == "ours")
    if settings.snippet:
        length = min(settings.snippet, schema.input_shape[0] + 1)
        return SnippetAutoEncoder(schema.outputs, length, code, width)
    return SequenceAutoEncoder(schema.outputs, width, code, settings.autoencoder_layers or 1)
