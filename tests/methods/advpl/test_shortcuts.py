"""AdvPL's own Adam, gradients and cache give what autograd and `torch.optim` give afresh."""

from unittest.mock import patch

import pytest
import torch
from helpers import SCHEMAS, assert_same, examples, learner_of, split_network
from methods.advpl.federating import Sharers
from torch import nn
from torch.nn.functional import leaky_relu, softplus

from fedpersonal.methods.advpl import cache, selectors
from fedpersonal.methods.advpl.autoencoders import perceptron
from fedpersonal.methods.advpl.backprop import Adam
from fedpersonal.methods.advpl.selectors import BATCH, GAN_RATE, GANSelector
from fedpersonal.methods.advpl.trainer import Adversary, Trainer


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def contest(logits, real):
    return softplus(-logits[:real]).mean() + softplus(logits[real:]).mean()


def test_adam_is_torchs_whatever_the_layout_of_a_gradient():
    torch.manual_seed(0)
    start, wanted = torch.randn(3, 5), torch.randn(5, 3)
    ours, theirs, unused = (start.clone().requires_grad_() for _ in range(3))
    adam, plain = Adam([ours, unused], 0.1, 0.5), torch.optim.Adam([theirs], 0.1, (0.5, 0.999))
    for _ in range(5):
        adam.minimize((ours.T.contiguous() - wanted).square().sum())
        descend(plain, (theirs.T - wanted).square().sum())
    torch.testing.assert_close(ours, theirs)
    assert torch.equal(unused, start)


def test_the_gans_steps_are_autograds():
    def fitted(fit):
        torch.manual_seed(0)
        selector = GANSelector(SCHEMAS["mlp"], 4, 8, None, 1, 5, paper=True)
        fit(selector, torch.randn(20, 4))
        return selector.discriminator.state_dict()

    def plainly(selector, pieces):
        selectors._draw(pieces, 16 * len(pieces))
        real, discriminator = selector.autoencoder.encoder(pieces).detach(), selector.discriminator
        generator = selector._new_generator("cpu")
        of_generator, of_discriminator = (
            torch.optim.Adam(part.parameters(), GAN_RATE, (0.5, 0.999))
            for part in (generator, discriminator)
        )
        for _ in range(5):
            fakes = generator(torch.randn(BATCH, 4))
            both = torch.cat([selectors._draw(real, BATCH), fakes.detach()])
            descend(of_discriminator, contest(discriminator(both), BATCH))
            descend(of_generator, softplus(-discriminator(fakes)).mean())

    torch.set_default_dtype(torch.float64)
    try:
        torch.testing.assert_close(fitted(GANSelector._fit_gan), fitted(plainly))
    finally:
        torch.set_default_dtype(torch.float32)


def test_the_adversarys_steps_and_penalty_are_autograds():
    features = torch.randn(7, 2, 4, dtype=torch.float64, requires_grad=True)
    labels, adversary = torch.randint(3, (7, 2)), Adversary(0.6, 0.5, paper=False)
    torch.manual_seed(0)
    first, label, rest = nn.Linear(4, 100), nn.Embedding(3, 100), perceptron(100, 50, 1)
    nn.init.zeros_(label.weight)
    plain = torch.optim.Adam(nn.ModuleList([first, label, rest]).double().parameters(), 0.01)

    def logits(features):
        return rest(leaky_relu(first(features[:, -1]) + label(labels[:, -1]), 0.2))[:, 0]

    torch.manual_seed(0)
    for _ in range(4):
        penalty, weights = adversary.step(features, labels, 3, SCHEMAS["mlp"], 0.01, 0.5)
        descend(plain, contest(before := logits(features.detach()), 3))
        odds = (0.5 * before[3:].clamp(-3, 3)).exp()
        torch.testing.assert_close(weights, odds / odds.mean())
        wanted = 0.6 * 0.5 * softplus(-logits(features)[3:]).mean()
        torch.testing.assert_close(*(torch.autograd.grad(x, features) for x in (penalty, wanted)))


@pytest.mark.parametrize(
    ("first", "second", "settings", "fits", "stages"),
    [
        ("pl-sim", "advpl", {"usefulness": True}, 0, None),
        ("pl-sim", "pl-sim", {"selector_steps": 9, "rate": 0.01}, 4, 8),
        ("pl-sim", "pl-rand", {}, 0, 4),
        ("global", "global-ft", {}, 0, 4),
    ],
)
def test_a_later_trial_repeats_only_what_differs(first, second, settings, fits, stages):
    wanted, federation = Sharers().run(second, **settings).models(), Sharers().run(first)
    with (
        patch.object(GANSelector, "fit", autospec=True, side_effect=GANSelector.fit) as fit,
        patch.object(Trainer, "train", autospec=True, side_effect=Trainer.train) as train,
    ):
        assert_same(federation.run(second, **settings).models(), wanted)
    assert fit.call_count == fits and stages in (None, train.call_count)


def test_the_cache_tells_inputs_and_seeds_apart_and_stays_within_its_size(monkeypatch):
    network, rows, runs = learner_of(split_network()).network, examples(5).inputs, []

    def drawn(seed, inputs):
        def work():
            runs.append(seed)
            return {"noised": inputs + torch.rand(())}

        torch.manual_seed(seed)
        found = cache.cached(network, "noise", [inputs], work)["noised"]
        return found.add_(1).tolist(), torch.rand(())

    monkeypatch.setattr(cache, "CACHE_BYTES", 3 * torch.get_rng_state().nbytes)
    asked = [(0, rows), (0, rows + 1), (1, rows)]
    assert [drawn(*each) for each in asked] == [drawn(*each) for each in asked]
    assert runs == [0, 0, 1, 1]
