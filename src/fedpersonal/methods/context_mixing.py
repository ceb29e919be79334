"""Context mixing: counts of the user, of all users and of the window, weighed by one network."""

from collections.abc import Iterator
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor

from fedpersonal.core.aggregation import adam_step
from fedpersonal.core.examples import Examples
from fedpersonal.core.seeding import derive_seed
from fedpersonal.core.tensors import Tensors, under_prefix, with_prefix
from fedpersonal.methods.base import Client, Method
from fedpersonal.methods.exchange import UNREFITTED, Cohort, ExchangeMethod, Federation, cohort_task
from fedpersonal.methods.shared_counts import count_runs, shared_counts
from fedpersonal.models.context_mixing import (
    SHARED_COLUMNS,
    VERSION,
    ContextMixer,
    Mixer,
    candidates,
)
from fedpersonal.models.learning import MIN_CHANCE
from fedpersonal.models.ngram import extend_hash
from fedpersonal.models.token_counts import (
    END_OF_TIME,
    Followers,
    History,
    SharedCounts,
    context_hashes,
    sorted_keys,
    timed,
)
from fedpersonal.privacy.settings import PrivacySettings
from fedpersonal.settings import Count, Positive

# A step takes more users while they have too few rows, and fewer where it takes long to index them.
MIN_USERS, MAX_USERS, MAX_INDEXED_ROWS = 5, 16, 100_000
# One network serves in all cases, so these shares of rows are trained on as if the model kept
# learning, as if it had no history, and as if the user had come after the fit.
LEARNING, NO_HISTORY, NEWCOMERS = 0.25, 0.1, 0.12
# A frozen history ends before the row, by up to this share of the user's rows.
MAX_GAP = 0.3
# The steps over which the learning rate rises.
WARM_UP = 5


class ContextMixing(ExchangeMethod):
    """Counts of what followed the latest tokens, for the user, for all users and within the window.

    A small network weighs them. Both it and all users' counts are learned from sums.
    """

    reads_tokens: ClassVar[bool | None] = True
    shrinks: ClassVar[bool] = True
    rounds_per_user: ClassVar[float] = 0.5
    tuned: ClassVar[tuple[str, ...]] = ("rate", "steps")

    steps: Count = 80
    """How many steps of Adam train the network, each on the summed gradient of a few users."""
    batch_size: Count = 768
    """The rows in one step, over all its users."""
    rate: Positive = 0.02
    """The learning rate, which falls to 0 over the second half of the steps."""
    width: Count = 32
    """The width of the network's two layers."""
    min_count: Count = 2
    """A run of tokens is in the shared counts only if all users together have it this often."""
    own_counts: bool = True
    """Whether each user's model has its history. Without that it is one model for all."""
    after: str | None = None
    """The label of an earlier `context-mixing` of the same `width`, whose counts and network then
    serve without more training."""

    @property
    def starts_from(self) -> str | None:
        return self.after

    def can_start_from(self, earlier: Method) -> bool:
        return earlier.architecture == self.architecture

    @property
    def architecture(self) -> dict[str, Any]:
        return {"name": "context-mixing", "width": self.width, "version": VERSION}

    def why_no_epsilon(self, privacy: PrivacySettings) -> str | None:
        return "its counts and gradients are not clipped; use `private-counts`"

    def prepare(self, federation: Federation, shared: Tensors) -> Tensors:
        def counted(refit: bool) -> Tensors:
            sums = partial(federation.aggregate, "runs", refit=refit)
            counts = shared_counts(federation.schema.outputs, self.min_count, sums)
            return with_prefix("shared_", counts._asdict())

        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(derive_seed(federation.seed, "initial weights"))
            mixer = ContextMixer(federation.schema, self.width).mixer
        counts, everyone = counted(refit=False), federation.training_users
        weights = self._trained(federation, mixer.state_dict(), counts)
        if federation.refits and any(federation.info(u).validation_rows for u in everyone):
            counts = counted(refit=True) | with_prefix(UNREFITTED, counts)
        return counts | with_prefix("mixer.", weights)

    def personalize(self, client: Client) -> Iterator[Tensors]:
        yield with_prefix("own_", History.of(client.rows.all)._asdict()) if self.own_counts else {}

    def _trained(self, federation: Federation, weights: Tensors, counts: Tensors) -> Tensors:
        moments: Tensors = {}
        for step in range(self.steps):
            seed = derive_seed(federation.seed, "mixer", step)
            users = self._sample(federation, torch.Generator().manual_seed(seed))
            about = {"seed": seed, "rows": -(-self.batch_size // len(users))}
            sent = with_prefix("mixer.", weights) | counts
            sent |= {name: torch.tensor(value) for name, value in about.items()}
            sums = federation.aggregate("gradient", sent, users=users)
            gradient = {name: sums[name].cpu() / max(int(sums["rows"]), 1) for name in weights}
            rate = self.rate * min((step + 1) / WARM_UP, 1, 2 - 2 * step / self.steps)
            weights = adam_step(weights, gradient, rate, moments)
        return weights

    def _sample(self, federation: Federation, generator: torch.Generator) -> list[str]:
        everyone, users, rows = federation.training_users, [], 0
        for at in torch.randperm(len(everyone), generator=generator)[:MAX_USERS].tolist():
            users.append(everyone[at])
            rows += federation.info(everyone[at]).train_rows
            if rows >= (self.batch_size if len(users) >= MIN_USERS else MAX_INDEXED_ROWS):
                break
        return users

    @cohort_task("runs")
    def runs(self, cohort: Cohort) -> Tensors:
        return count_runs(cohort.train, cohort.shared)

    @cohort_task("gradient")
    def gradient(self, cohort: Cohort) -> Tensors:
        counts = SharedCounts(**under_prefix("shared_", cohort.shared))
        mixer = Mixer(self.width).to(counts.totals.device)
        mixer.load_state_dict(under_prefix("mixer.", cohort.shared))
        seed, size, rows = int(cohort.shared["seed"]), int(cohort.shared["rows"]), 0
        for own in filter(None, cohort.train):
            generator = torch.Generator().manual_seed(
                derive_seed(seed, "rows", int(own.targets.sum()))
            )
            at = torch.randperm(len(own), generator=generator)[:size].to(own.targets.device)
            chances = held_out_chances(
                mixer, counts, own, at, *_drawn_times(at, len(own), generator)
            )
            torch.autograd.backward(-chances.clamp(min=MIN_CHANCE).log().sum())
            rows += len(at)
        return {"rows": torch.tensor(rows)} | {
            name: torch.zeros_like(weight) if weight.grad is None else weight.grad
            for name, weight in mixer.named_parameters()
        }


def _drawn_times(
    at: Tensor, rows: int, generator: torch.Generator
) -> tuple[Tensor, Tensor, Tensor]:
    """The last three arguments of `held_out_chances`, drawn as a model will meet them."""
    gap, case, new, known = torch.rand(4, len(at), generator=generator).to(at.device)
    fitted = (at - MAX_GAP * rows * gap).long().clamp(min=0)
    learns, new = case < LEARNING, new < NEWCOMERS
    frozen = torch.where(new, (fitted * known**4).long(), fitted) * (case < 1 - NO_HISTORY)
    return torch.where(learns, at, frozen), fitted * ~new, learns


def held_out_chances(
    mixer: Mixer,
    shared: SharedCounts,
    own: Examples,
    at: Tensor,
    known: Tensor,
    counted: Tensor,
    learns: Tensor,
) -> Tensor:
    """What the model gives the targets of the rows `at`, with counts that do not hold them.

    For each, the history has the first `known` of the user's rows, and the shared counts are rid of
    all but the first `counted`. A network that saw each answer in its counts would overtrust them.
    """
    hashes, times = context_hashes(own.inputs), torch.arange(len(own), device=at.device)[:, None]
    history = History(sorted_keys([timed(hashes, times)]), own.targets)
    runs = extend_hash(hashes[:, [0, *SHARED_COLUMNS]], own.targets[:, None])
    keys = sorted_keys([timed(runs, times)])

    def own_part(contexts: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """How often each run occurs in the rows that are counted, and in those that are not."""
        asked, parts = tokens >= 0, tokens.new_zeros(2, *tokens.shape)
        runs = extend_hash(contexts[..., None], tokens)[asked]
        ends = 0, counted[asked.nonzero()[:, 0]], END_OF_TIME
        parts[:, asked] = torch.searchsorted(
            keys, torch.stack([timed(runs, t) for t in ends])
        ).diff(dim=0)
        return parts[0], parts[1]

    rows, contexts = own[at], hashes[at]
    tokens, counts, users = shared.followers(others := contexts[:, SHARED_COLUMNS])
    earlier, later = own_part(others, tokens)
    users = users - ((later > 0) & (earlier == 0)).float()
    followers = Followers(tokens, counts - later, users).only(counts > later)
    found = candidates(rows.inputs, history.followers(contexts, known), followers, shared.totals)
    totals = shared.totals[found.tokens] - own_part(contexts[:, 0], found.tokens)[1]
    chances: Tensor = mixer(found, shared.frequency(totals.clamp(min=0)), learns)
    drawn = chances[:, -1] * shared.frequency(shared.totals[rows.targets])
    drawn = drawn + chances[:, -2] * (found.cache * (rows.inputs == rows.targets[:, None])).sum(1)
    return drawn + (chances[:, :-2] * (found.tokens == rows.targets[:, None])).sum(1)
