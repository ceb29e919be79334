"""The built-in metrics against scikit-learn."""

import math
from functools import partial

import pytest
import torch
from helpers import Federation, examples, learner_of, network
from sklearn import metrics as sklearn

from fedpersonal.errors import BadInputError
from fedpersonal.metrics import area_under_curve, metric_name, metrics_for, score
from fedpersonal.registry import METRICS
from fedpersonal.schema import Schema, Task

CLASSES = Schema(Task.CLASSIFICATION, (4,), 7)
LABELS = list(range(7))


def of_answers(function, **options):
    return lambda targets, chances: function(targets, chances.argmax(1), **options)


def mean_auc(targets, chances):
    areas = [sklearn.roc_auc_score(targets == each, chances[:, each]) for each in set(targets)]
    return sum(areas) / len(areas)


REFERENCES = {
    "accuracy": of_answers(sklearn.accuracy_score),
    "balanced-accuracy": of_answers(sklearn.balanced_accuracy_score),
    "macro-f1": of_answers(sklearn.f1_score, average="macro"),
    "log-loss": partial(sklearn.log_loss, labels=LABELS),
    "perplexity": lambda *both: math.exp(sklearn.log_loss(*both, labels=LABELS)),
    "auc": mean_auc,
    "top-5": partial(sklearn.top_k_accuracy_score, k=5, labels=LABELS),
    "top-2": partial(sklearn.top_k_accuracy_score, k=2, labels=LABELS),
}


def answers(shape=(60,), classes=7):
    generator = torch.Generator().manual_seed(0)
    targets = torch.randint(classes, shape, generator=generator)
    noise = torch.randn(*shape, 7, generator=generator, dtype=torch.float64)
    return targets, noise + torch.nn.functional.one_hot(targets, 7)


def test_every_built_in_metric_has_a_reference():
    assert set(METRICS.built_in) <= {*REFERENCES, "mse", "mae"}


@pytest.mark.filterwarnings("ignore:y_pred contains classes not in y_true")
@pytest.mark.parametrize(("shape", "classes"), [((60,), 7), ((60,), 2), ((12, 5), 7)])
@pytest.mark.parametrize("name", REFERENCES)
def test_classes_and_tokens_are_scored_as_scikit_learn_does(name, shape, classes):
    targets, outputs = answers(shape, classes)
    chances = outputs.softmax(-1).flatten(0, -2).numpy()
    expected = REFERENCES[name](targets.flatten().numpy(), chances)
    assert score([name], CLASSES, targets, outputs) == {name: pytest.approx(expected)}


def test_a_target_for_a_whole_sequence_is_scored_at_its_last_position():
    targets, outputs = answers((12, 5))
    whole, last = (score(REFERENCES, CLASSES, targets[:, -1], o) for o in (outputs, outputs[:, -1]))
    assert whole == last


def test_auc_counts_a_tie_as_half():
    own, others = (
        torch.randint(5, (n,), generator=torch.Generator().manual_seed(n)) for n in (9, 30)
    )
    expected = sklearn.roc_auc_score([1] * 9 + [0] * 30, torch.cat([own, others]))
    assert area_under_curve(own, others) == pytest.approx(expected)


@pytest.mark.parametrize("shape", [(9,), (9, 2)])
def test_regression_is_scored_in_the_datas_own_units(shape):
    targets, outputs = torch.randn(2, *shape, generator=torch.Generator().manual_seed(0)).double()
    schema = Schema(Task.REGRESSION, (4,), len(shape), unit=400, center=170)
    own = [170 + 20 * each for each in (targets, outputs)]
    assert score(["mse", "mae"], schema, targets, outputs.view(9, -1)) == {
        "mse": pytest.approx(sklearn.mean_squared_error(*own)),
        "mae": pytest.approx(sklearn.mean_absolute_error(*own)),
    }


def test_auc_is_undefined_for_one_class():
    assert list(score(["auc", "accuracy"], CLASSES, *answers(classes=1))) == ["accuracy"]


def test_an_unknown_label_is_always_wrong_and_has_no_loss():
    targets, outputs = torch.tensor([0, -1]), torch.eye(7)[[0, 0]]
    scores = score(["accuracy", "top-5", "log-loss"], CLASSES, targets, outputs)
    loss = pytest.approx(math.log(6 + math.e) - 1)
    assert scores == {"accuracy": 0.5, "top-5": 0.5, "log-loss": loss}
    assert score(["log-loss", "perplexity", "auc"], CLASSES, targets[1:], outputs[1:]) == {}


@pytest.mark.parametrize("label", [0, -1])
@pytest.mark.parametrize("name", ["accuracy", "balanced-accuracy", "macro-f1", "top-5"])
def test_a_diverged_model_gets_nothing_right(name, label):
    learner = learner_of(network())
    weights = {key: w * torch.nan for key, w in learner.network.weights().items()}
    outputs = learner.predict(weights, examples(5).inputs)
    assert score([name], CLASSES, torch.full((5,), label), outputs) == {name: 0}


@pytest.mark.parametrize("name", ["log-loss", "perplexity", "auc", "mse", "mae"])
def test_a_score_that_is_not_finite_is_a_failure(name):
    targets, outputs = answers()
    schema = CLASSES
    if name in ("mse", "mae"):
        schema, outputs = Schema(Task.REGRESSION, (4,), 1), outputs[:, :1]
    with pytest.raises(FloatingPointError, match="not finite"):
        score([name], schema, targets, outputs * torch.nan)


def test_names_are_forgiving_and_must_suit_the_task():
    assert [metric_name(name) for name in ("Macro F1", "top_3")] == ["macro-f1", "top-3"]
    with pytest.raises(BadInputError, match="did you mean `accuracy`"):
        metric_name("acuracy")
    for task, name in [(Task.REGRESSION, "accuracy"), (Task.CLASSIFICATION, "mse")]:
        with pytest.raises(BadInputError, match=f"`{name}` cannot score"):
            metrics_for(task, [name])


def test_a_strategy_reports_each_metric_that_it_is_given():
    federation, model = Federation(), network()
    model.load_state_dict(
        federation.start("fedavg-ft", metrics=["auc", "log-loss"], evaluate_epochs=0)
    )
    rows = federation.users["v0"].held_out
    both = rows.targets.numpy(), model(rows.inputs).softmax(1).detach().numpy()
    assert federation.result.evaluate_metrics_clientapp[1] == {
        "auc_after_0": pytest.approx(mean_auc(*both)),
        "log-loss_after_0": pytest.approx(sklearn.log_loss(*both, labels=[0, 1, 2])),
    }
