import copy
import math

import pytest
import torch
from helpers import SCHEMAS, examples, split_network
from sklearn.metrics import roc_auc_score

from fedpersonal.core.examples import Examples
from fedpersonal.core.ngram import NGram
from fedpersonal.core.personal import Adversary, PersonalTrainer, Recipe, _Game
from fedpersonal.core.picking import area_under_curve, pick
from fedpersonal.models.autoencoders import SnippetAutoEncoder, VectorAutoEncoder
from fedpersonal.models.selectors import Discriminating, NearTheMean, Useful
from fedpersonal.schema import Schema, Task


def test_ngram_against_a_hand_count():
    # 0 is followed by 1 twice and by 2 once; 1 is followed by 0 once.
    model = NGram(vocabulary=3, order=2, smoothing=1, last_only=False)
    model.count(Examples(torch.tensor([[0, 1], [0, 0]]), torch.tensor([[1, 0], [1, 2]])))
    unigram = (torch.tensor([1, 2, 1]) + 3 / 3) / (4 + 3)
    after_0 = (torch.tensor([0, 2, 1]) + 2 * unigram) / (3 + 2)
    after_1 = (torch.tensor([1, 0, 0]) + unigram) / (1 + 1)
    found = model(torch.tensor([[0, 1, 2]])).exp()
    torch.testing.assert_close(found[0], torch.stack([after_0, after_1, unigram]))


def test_ngram_counts_add_with_their_weights_and_keep_contexts_apart():
    model = NGram(vocabulary=3, order=3, smoothing=1e-6, last_only=True)
    model.count(Examples(torch.tensor([[0, 1], [1, 0]]), torch.tensor([2, 0])))
    model.count(Examples(torch.tensor([[0, 1]]), torch.tensor([1])), weight=3)
    found = model(torch.tensor([[0, 1], [1, 0]])).exp()
    torch.testing.assert_close(found, torch.tensor([[0, 0.75, 0.25], [1, 0, 0]]))


def test_auc_is_scikit_learns():
    own, others = (
        torch.randint(5, (n,), generator=torch.Generator().manual_seed(n)) for n in (9, 30)
    )
    expected = roc_auc_score([1] * 9 + [0] * 30, torch.cat([own, others]))
    assert area_under_curve(own, others) == pytest.approx(expected)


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
        selector = NearTheMean(schema, measure)
        selector.fit(own)
        assert selector(other)[0].tolist() == pytest.approx([expected] * 2)


def counting(step, rows=60):
    tokens = (torch.randint(9, (rows, 1)) + step * torch.arange(7)) % 9
    return Examples(tokens[:, :-1], tokens[:, -1])


def blobs(label, rows=60):
    centre = torch.randn(1, 4, 4, generator=torch.Generator().manual_seed(label))
    return Examples(centre + 0.3 * torch.randn(rows, 1, 4, 4), torch.full((rows,), label))


@pytest.mark.parametrize(
    ("rows", "autoencoder"),
    [
        (counting, lambda: SnippetAutoEncoder(9, 3, 16, 32)),
        (blobs, lambda: VectorAutoEncoder(SCHEMAS["vgg"], 16, 32, with_label=True)),
    ],
)
def test_d1_knows_its_users_rows_and_its_profile_is_all_that_it_needs(rows, autoencoder):
    torch.manual_seed(0)
    fitted, neighbours = (Discriminating(autoencoder(), 16, 150, corrupt=True) for _ in range(2))
    fitted.fit(rows(1))
    neighbours.load_profile(fitted.profile())
    own, others = rows(1), rows(2)
    with torch.no_grad():
        assert torch.equal(fitted(own), neighbours(own))
        assert area_under_curve(fitted(own)[:, 0], fitted(others)[:, 0]) > 0.95


def test_usefulness_discounts_what_the_user_already_knows():
    sure = torch.nn.Linear(4, 3)
    sure.weight.data.zero_(), sure.bias.data.copy_(torch.tensor([99.0, 0, 0]))
    selector = Useful(NearTheMean(SCHEMAS["mlp"], "euclidean"), sure, Task.CLASSIFICATION)
    scores = selector(Examples(torch.zeros(2, 4), torch.tensor([0, 1])))
    torch.testing.assert_close(scores, torch.tensor([[1, 0.2], [1, 1]]))


def jointly(steps=3, borrowed=None, validation=0, **options):
    network = split_network()
    before = copy.deepcopy(network.state_dict())
    trainer = PersonalTrainer(network, SCHEMAS["mlp"], Recipe(8, 0), examples(validation, 7))
    trainer.train_jointly(
        examples(20), borrowed or examples(20, 1), steps, 0.05, own_share=0.5, **options
    )
    return {name: tensor - before[name] for name, tensor in network.state_dict().items()}


def test_in_the_papers_form_only_the_adversary_moves_the_extractor():
    idle, playing = (jointly(adversary=Adversary(weight, "paper", 0)) for weight in (0, 1))
    assert not idle["encoder.0.weight"].any() and idle["classifier.weight"].any()
    assert playing["encoder.0.weight"].any()


def test_the_adversarys_loss_never_reaches_the_classifier():
    weak, strong = (jointly(1, adversary=Adversary(weight, "ours", 0)) for weight in (0.01, 100))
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
    game = _Game(Adversary(0, "ours", importance=1), SCHEMAS["mlp"], 0.003)
    batches = tuple(Examples(part, torch.zeros(4).long()) for part in (own, borrowed))
    for _ in range(200):
        _, weights = game.play((own, borrowed), batches, 1)
    assert weights.tolist() == pytest.approx([3, 1 / 3, 1 / 3, 1 / 3], rel=0.03)


def test_a_phase_that_only_harms_validation_is_undone():
    network, rows = split_network(), examples(20)
    before = copy.deepcopy(network.state_dict())
    right = Examples(rows.inputs, network(rows.inputs).argmax(1))
    wrong = Examples(rows.inputs, network(rows.inputs).argmin(1))
    PersonalTrainer(network, SCHEMAS["mlp"], Recipe(8, 0), right).train(wrong, 40, 0.05)
    torch.testing.assert_close(network.state_dict(), before, rtol=0, atol=0)


def test_the_papers_stage_is_never_undone_and_divergence_is_not_hidden():
    network, rows = split_network(), examples(20)
    right, wrong = (
        Examples(rows.inputs, f(network(rows.inputs), 1)) for f in (torch.argmax, torch.argmin)
    )
    trainer, before = (
        PersonalTrainer(network, SCHEMAS["mlp"], Recipe(8, 0), right),
        network.classifier.weight.clone(),
    )
    trainer.train_jointly(wrong, wrong, 40, 0.05, own_share=0.5, adversary=Adversary(1, "paper", 0))
    assert not torch.equal(network.classifier.weight, before)
    with pytest.raises(FloatingPointError):
        trainer.train(rows.with_inputs(rows.inputs * torch.nan), 2, 0.05)
