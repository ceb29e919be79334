"""AdvPL: a user borrows samples like its own from other users, and trains on both.

1. A user fits a *selector* to its rows: an auto-encoder, and a GAN's discriminator on the codes.
2. The server passes it to the user's neighbours, who answer with a score for each of their rows.
3. The server picks rows by those scores, and relays them to the user.
4. The user trains on its own rows, then on both sets against an adversary, then on its own again.

`PL`, `Borrowing`, `PLSimilar` and `AdvPL` each add one of these parts to the class before.
"""

from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, model_validator

from fedpersonal.methods.advpl.borrowing import Borrowing, OpenShare, Pick
from fedpersonal.methods.advpl.selectors import GANSelector, Selector
from fedpersonal.methods.advpl.trainer import Adversary
from fedpersonal.schema import Schema
from fedpersonal.settings import Count, Natural, NonNegative, Share

Form = Literal["ours", "paper"]
Width = Annotated[int, Field(ge=2)]


class PLSimilar(Borrowing):
    """Borrowing by AdvPL's selector, without its adversary."""

    pick: Pick = "diverse"
    selector: Form = "ours"
    """The `paper`'s codes whole inputs, and its discriminator sees only the generator's fakes."""
    selector_steps: Annotated[int, Field(ge=3)] = 300
    """The GAN's steps. The auto-encoder takes a third as many."""
    code: Width = 64
    """The width of the auto-encoder's code."""
    autoencoder_width: Width = 128
    """The width of its hidden layers or, in the paper's form, of its embedding."""
    autoencoder_layers: Count | None = None
    """For the paper's selector, its LSTM layers; 1 by default."""
    snippet: Count | None = None
    """For our selector, how many tokens in a row it codes at a time; 5 by default."""
    usefulness: bool = False
    """Whether to prefer samples that the user's own model gets wrong. That model is then sent."""

    def new_selector(self, schema: Schema) -> Selector:
        return GANSelector(schema, *self.selector_key)

    @property
    def selector_key(self) -> tuple[int, int, int | None, int | None, int, bool]:
        sizes = self.code, self.autoencoder_width, self.snippet, self.autoencoder_layers
        return *sizes, self.selector_steps, self.selector == "paper"

    @property
    def sends_model(self) -> bool:
        return self.usefulness

    @model_validator(mode="after")
    def _resolve(self) -> Self:
        self._only_when(self.selector == "paper", "`selector: paper`", autoencoder_layers=1)
        self._only_when(self.selector == "ours", "`selector: ours`", snippet=5)
        if self.usefulness and self.pick != "diverse":
            raise ValueError("`usefulness` has no effect without `pick: diverse`; remove it")
        return self


class AdvPL(PLSimilar):
    """Borrowing by a GAN's scores, and training against an adversary that tells the sets apart."""

    tuned: ClassVar[tuple[str, ...]] = ("rate", "closing_rate", "adversary_weight")

    adversary: Form = "ours"
    """In the `paper`'s form the encoder learns from the adversary alone, which sees no label."""
    adversary_weight: NonNegative = 0.03
    """The paper's lambda, the weight of the adversary's loss."""
    importance: NonNegative = 0.1
    """A borrowed row's weight is the adversary's odds that it is the user's own, to this power."""

    def new_adversary(self) -> Adversary:
        return Adversary(self.adversary_weight, self.importance, paper=self.adversary == "paper")


class PaperAdvPL(AdvPL):
    """AdvPL as the paper gives it."""

    selector: Form = "paper"
    pick: Pick = "top"
    threshold: Share = 0.5
    autoencoder_width: Width = 32
    own_share: OpenShare = 0.5
    warm_steps: Natural = 240
    closing_steps: Natural = 0
    adversary: Form = "paper"
    adversary_weight: NonNegative = 1.0
    importance: NonNegative = 0.0
