"""AdvPL's selectors, picking and joint training, each against its definition."""

import math

import pytest
import torch
from helpers import SCHEMAS, assert_same, client_of, examples, learner_of, split_network

from fedpersonal.core.examples import Examples
from fedpersonal.core.tensors import descend
from fedpersonal.methods.advpl.baselines import MeanSelector
from fedpersonal.methods.advpl.selectors import GANSelector, pick, usefulness
from fedpersonal.methods.advpl.trainer import Adversary, Trainer
from fedpersonal.metrics import area_under_curve
from fedpersonal.schema import Schema, Task


def picked(scores, budget, rule, seed=0, eligible=None):
    scores = torch.tensor(scores)[:, None].expand(-1, 2)
    eligible = torch.ones(len(scores), dtype=torch.bool) if eligible is None else eligible
    return pick(scores, eligible, budget, rule, torch.Generator().manual_seed(seed)).tolist()


def test_top_takes_the_best_of_those_allowed():
    assert picked([0.1, 0.9, 0.8, 0.7], 2, "top") == [1, 2]
    assert picked([0.1, 0.9, 0.8], 5, "top", eligible=torch.tensor([True, False, True])) == [0, 2]


@pytest.mark.parametrize(
    ("rule", "odds"), [("random", 1 / 4), ("diverse", (0.6 / 0.9) ** 2 / 4**0.5)]
)
def test_one_draw_has_its_stated_odds(rule, odds):
    """One sample against four copies of a likelier one."""
    draws = [picked([0.6, 0.9, 0.9, 0.9, 0.9], 1, rule, seed) == [0] for seed in range(1500)]
    assert sum(draws) / len(draws) == pytest.approx(odds / (1 + odds), abs=0.03)


def test_the_papers_distances():
    schema = Schema(Task.LAST_TOKEN, (2,), 3)
    own, other = (Examples(torch.tensor([row]), torch.zeros(1).long()) for row in ([0, 1], [1, 2]))
    for measure, expected in [("euclidean", 1 / (1 + math.sqrt(0.5))), ("cosine", 0.75)]:
        selector = MeanSelector(schema, cosine=measure == "cosine")
        selector.fit(own)
        assert selector(other)[0].tolist() == pytest.approx([expected] * 2)


def counting(step, rows=60):
    tokens = (torch.randint(9, (rows, 1)) + step * torch.arange(7)) % 9
    return Examples(tokens[:, :-1], tokens[:, -1])


def blobs(label, rows=60):
    centre = torch.randn(1, 4, 4, generator=torch.Generator().manual_seed(label))
    return Examples(centre + 0.3 * torch.randn(rows, 1, 4, 4), torch.full((rows,), label))


@pytest.mark.parametrize(
    ("rows", "schema"), [(counting, Schema(Task.LAST_TOKEN, (6,), 9)), (blobs, SCHEMAS["vgg"])]
)
def test_d1_knows_its_users_rows_and_its_shared_tensors_are_all_that_it_needs(rows, schema):
    torch.manual_seed(0)
    fitted, neighbours = (GANSelector(schema, 16, 32, 3, None, 150, paper=False) for _ in range(2))
    fitted.fit(rows(1))
    neighbours.load_state_dict(fitted.shared_tensors(), strict=False)
    own, others = rows(1), rows(2)
    with torch.no_grad():
        assert torch.equal(fitted(own), neighbours(own))
        assert area_under_curve(fitted(own)[:, 0], fitted(others)[:, 0]) > 0.95


def test_usefulness_discounts_what_the_user_already_knows():
    sure = torch.nn.Linear(4, 3)
    sure.weight.data.zero_(), sure.bias.data.copy_(torch.tensor([99.0, 0, 0]))
    rows = Examples(torch.zeros(2, 4), torch.tensor([0, 1]))
    similar = MeanSelector(SCHEMAS["mlp"], cosine=False)(rows)
    scores = usefulness(similar, learner_of(sure), sure.state_dict(), rows)
    torch.testing.assert_close(scores, torch.tensor([[1, 0.2], [1, 1]]))


def trainer_of(network, validation):
    client = client_of(learner_of(network), network.state_dict(), None, validation=validation)
    return Trainer(client, batch_size=8, dropout=0)


def jointly(steps=3, borrowed=None, **options):
    """The change in the weights."""
    network = split_network()
    trainer = trainer_of(network, None)
    trainer.train_jointly(
        examples(20), borrowed or examples(20, 1), steps, 0.05, own_share=0.5, **options
    )
    return descend(trainer.weights, network.state_dict(), 1)


def test_in_the_papers_form_only_the_adversary_moves_the_encoder():
    idle, active = (jointly(adversary=Adversary(weight, 0, paper=True)) for weight in (0, 1))
    assert not idle["encoder.0.weight"].any() and idle["classifier.weight"].any()
    assert active["encoder.0.weight"].any()


def test_the_adversarys_loss_never_reaches_the_classifier():
    weak, strong = (
        jointly(1, adversary=Adversary(weight, 0, paper=False)) for weight in (0.01, 100)
    )
    assert torch.equal(weak["classifier.weight"], strong["classifier.weight"])
    assert not torch.equal(weak["encoder.0.weight"], strong["encoder.0.weight"])


def test_a_second_head_keeps_borrowed_labels_from_the_users_classifier():
    rows = examples(20, 1)
    relabelled = Examples(rows.inputs, (rows.targets + 1) % 3)
    first, second = (jointly(1, borrowed, second_head=True) for borrowed in (rows, relabelled))
    assert torch.equal(first["classifier.weight"], second["classifier.weight"])
    assert not torch.equal(first["encoder.0.weight"], second["encoder.0.weight"])


def test_importance_weights_approach_the_ratio_of_densities():
    # Own rows are 3 to 1 at the two points and borrowed ones 1 to 3: ratios 3 and 1/3.
    torch.manual_seed(0)
    own, borrowed = (torch.tensor(x)[:, None] for x in ([1.0, 1, 1, -1], [1.0, -1, -1, -1]))
    adversary = Adversary(0, importance=1, paper=False)
    features, labels = torch.cat([own, borrowed]), torch.zeros(8).long()
    for _ in range(200):
        _, weights = adversary.step(features, labels, 4, SCHEMAS["mlp"], 0.003, 1)
    assert weights.tolist() == pytest.approx([3, 1 / 3, 1 / 3, 1 / 3], rel=0.03)


def test_a_phase_that_only_harms_validation_is_undone():
    network, rows = split_network(), examples(20)
    right = Examples(rows.inputs, network(rows.inputs).argmax(1))
    wrong = Examples(rows.inputs, network(rows.inputs).argmin(1))
    trainer = trainer_of(network, right)
    trainer.train(wrong, 40, 0.05)
    assert_same(trainer.weights, dict(split_network().state_dict()))


def test_the_papers_stage_is_never_undone_and_divergence_is_not_hidden():
    network, rows = split_network(), examples(20)
    right, wrong = (
        Examples(rows.inputs, f(network(rows.inputs), 1)) for f in (torch.argmax, torch.argmin)
    )
    trainer = trainer_of(network, right)
    trainer.train_jointly(
        wrong, wrong, 40, 0.05, own_share=0.5, adversary=Adversary(1, 0, paper=True)
    )
    assert not torch.equal(trainer.weights["classifier.weight"], network.classifier.weight)
    with pytest.raises(FloatingPointError):
        trainer.train(rows.with_inputs(rows.inputs * torch.nan), 2, 0.05)
