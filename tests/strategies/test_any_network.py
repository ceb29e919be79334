"""Any ordinary network trains under every method that can apply to it, through `serve`."""

import copy
from functools import partial
from itertools import product

import pytest
import torch
from flwr.app import ArrayRecord
from flwr.clientapp import ClientApp
from helpers import BUILT_IN, assert_same, distance, examples, matrix
from methods.advpl.federating import quick
from models import ordinary as nets
from strategies.apps import grid_of, weights
from torch import nn
from torch.utils.data import StackDataset, TensorDataset

from fedpersonal import BadInputError, load_model, protocol
from fedpersonal.clients import UserData
from fedpersonal.core.inputs import call
from fedpersonal.core.tensors import all_finite, tensor_bytes
from fedpersonal.errors import MethodFailedError
from fedpersonal.storage import load_tensors
from fedpersonal.strategies import PersonalizedStrategy

pytestmark = pytest.mark.usefixtures("made_up_flops")

ON_VECTORS = [n for n, m in BUILT_IN.items() if m.uses_network and m.reads_tokens is not True]
ON_TOKENS = [n for n, m in BUILT_IN.items() if m.uses_network and m.reads_tokens is not False]
SHORT = {"local_epochs": 1, "local_steps": 2, "head_epochs": 1, "loss_after_epochs": 1}
USERS = "0", "1", "2"
# The train rows are the validation rows too, so that stopping early undoes no training.
PARTS = 0, 0, 2


def rows_of(name, part, kind="mlp"):
    rows = examples(12, 10 * int(name) + part, kind, torch.float32)
    return rows.inputs, rows.targets


def seeded(build, seed=0):
    torch.manual_seed(seed)
    return build()


class Trial:
    """A round and personalization of three users. `form` reshapes each (inputs, targets)."""

    def __init__(
        self, build, method, form=lambda *pair: pair, kind="mlp", node_seed=0, rounds=1, **serving
    ):
        self.build, self.form, self.kind, self.traffic = build, form, kind, []
        self.model, self.initial = seeded(build, node_seed), seeded(build).state_dict()
        self.data = {
            name: UserData(*(form(*rows_of(name, part, kind)) for part in PARTS)) for name in USERS
        }
        task = "next-token" if kind == "lstm" else "classification"
        app = ClientApp(mods=[self._record])
        grid = grid_of(self.model, lambda context: self.data, 1, app, task=task, **serving)
        short = {k: v for k, v in SHORT.items() if k in type(BUILT_IN[method]).model_fields}
        settings = {"name": method, **short, **quick(method)}
        strategy = PersonalizedStrategy(
            settings, evaluate_every=0, evaluate_epochs=1, metrics="log-loss"
        )
        self.result = strategy.start(grid, ArrayRecord(as_sent(self.initial)), rounds)
        self.weights = weights(self.result)
        self.scores = strategy.personalize(grid, self.result.arrays)
        self.strategy = strategy
        assert tuple(self.scores) == USERS and not strategy.federation.stack_error

    def _record(self, message, context, call_next):
        self.traffic += [message, call_next(message, context)]
        return self.traffic[-1]

    def names_sent(self):
        contents = [each.content for each in self.traffic if each.content.array_records]
        return {name for content in contents for name in protocol.read_tensors(content)}

    def loaded(self, folder, name):
        # Built from another seed, so that every tensor must come from the files.
        replaced = not self.strategy.method.uses_network
        return load_model(folder, name, network=None if replaced else seeded(self.build, 7))

    def check_saved_models(self, folder, tolerance=1e-5):
        for name, score in self.scores.items():
            (inputs, targets), model = rows_of(name, 2, self.kind), self.loaded(folder, name)
            if inputs.is_floating_point():
                inputs = inputs.to(next(model.parameters()).dtype)
            outputs = call(model, inputs).flatten(0, -2)
            loss = nn.functional.cross_entropy(outputs, targets.flatten()).item()
            assert loss == pytest.approx(score, abs=tolerance)


def as_sent(state):
    """Flower's arrays are numpy's, which has no bfloat16."""
    return {name: t.float() if t.dtype == torch.bfloat16 else t for name, t in state.items()}


def assert_twins(first, second, tolerance=1e-5):
    assert first.scores == pytest.approx(second.scores, abs=tolerance)
    own, other = (list(each.weights.values()) for each in (first, second))
    torch.testing.assert_close(own, other, atol=tolerance, rtol=0)


def rotation(cases, methods, usual=("fedmaml", "advpl", "fedavg-ft", "knn-per", "afml", "fedrep")):
    """Every pair. By default each case runs under one method, and the methods take turns."""
    turns = {case: usual[at % len(usual)] for at, case in enumerate(cases)}
    return matrix(product(cases, methods), lambda case, method: turns[case] == method)


def methods(*usual, of=ON_VECTORS):
    return pytest.mark.parametrize("method", matrix(of, lambda name: name in usual))


SHAPE = (4,), 3
NETWORKS = {
    "attention": partial(nets.Attention, *SHAPE),
    "half": lambda: nets.plain().half(),
    "half BatchNorm": lambda: nets.plain(nn.BatchNorm1d(16)).half(),
    "bf16": partial(nets.bf16, *SHAPE),
    "f16": partial(nets.f16, *SHAPE),
    "weight_norm": partial(nets.weight_norm, *SHAPE),
    "query": partial(nets.Query, *SHAPE),
    "tied": nets.tied,
    "used twice": nets.used_twice,
    "log_softmax": nets.LogSoftmax,
    "sequential": nets.plain,
    "bf16 BatchNorm": lambda: nets.plain(nn.BatchNorm1d(16)).bfloat16(),
}


@pytest.mark.parametrize(("network", "method"), rotation(NETWORKS, ON_VECTORS))
def test_it_trains_and_each_saved_model_gives_its_score(network, method, tmp_path):
    trial = Trial(NETWORKS[network], method, state_dir=tmp_path)
    assert list(trial.weights) == list(trial.initial) and all_finite(trial.weights)
    assert_same(dict(trial.model.state_dict()), dict(trial.initial))
    trial.check_saved_models(tmp_path, 5e-3 if "16" in network or "half" in network else 1e-5)
    if not BUILT_IN[method].architecture:
        assert distance(trial.loaded(tmp_path, "0").state_dict(), trial.initial) > 0
    if "BatchNorm" in network and BUILT_IN[method].federated:
        assert trial.weights["1.running_mean"].any()


@methods("fedavg-ft", "pl-euc")
def test_a_network_that_changes_its_inputs_spoils_no_row(method):
    copying, in_place = (Trial(partial(k, *SHAPE), method) for k in (nets.Copying, nets.InPlace))
    assert_twins(copying, in_place, 0)
    for name, own in in_place.data.items():
        for part, (inputs, _) in zip(PARTS, [own.train, own.validation, own.test], strict=True):
            assert torch.equal(inputs, rows_of(name, part)[0])


@pytest.mark.parametrize("build", [nets.tied, nets.used_twice])
def test_a_tied_tensor_gets_the_sum_of_its_gradients_and_travels_once(build):
    trial = Trial(build, "fedavg-ft")
    untied = nn.Sequential(*map(copy.deepcopy, seeded(build)))
    inputs, targets = map(torch.cat, zip(*(rows_of(name, 0) for name in USERS), strict=True))
    nn.functional.cross_entropy(untied(inputs), targets).backward()
    gradients = {name: weight.grad for name, weight in untied.named_parameters()}
    for kind in ["weight"] if build is nets.tied else ["weight", "bias"]:
        both = f"2.{kind}", f"4.{kind}"
        gradients |= dict.fromkeys(both, sum(gradients[name] for name in both))
    expected = {name: tensor - 0.1 * gradients[name] for name, tensor in trial.initial.items()}
    assert_same(trial.weights, expected, 1e-6)
    assert {"2.weight", "4.weight"} & trial.names_sent() == {"2.weight"}


@methods("fedper", "afml", "proto-maml", of=ON_TOKENS)
def test_a_language_models_head_may_be_tied_to_its_embedding(method, tmp_path):
    run = partial(Trial, partial(nets.LanguageModel, tie=True), method, kind="lstm")
    if method.startswith("proto"):
        with pytest.raises(MethodFailedError, match="a last layer with a weight of its own"):
            run()
        return
    trial = run(state_dir=tmp_path)
    assert torch.equal(trial.weights["embed.weight"], trial.weights["lm_head.weight"])
    assert "lm_head.weight" not in trial.names_sent()
    trial.check_saved_models(tmp_path)


def halves(inputs):
    return {"left": inputs[:, :1], "right": inputs[:, 1:]}


FORMS = {
    "dictionary, spread": (nets.Spread, lambda x, y: (halves(x), y)),
    "dictionary, whole": (nets.OneDictionary, lambda x, y: (halves(x), y)),
    "tuple, spread": (nets.Spread, lambda x, y: (x.split([1, 3], 1), y)),
    "tuple, whole": (nets.OneTuple, lambda x, y: (x.split([1, 3], 1), y)),
    "Dataset of tuples": (nets.Spread, lambda x, y: TensorDataset(*x.split([1, 3], 1), y)),
    "Dataset with labels": (nets.Spread, lambda x, y: StackDataset(**halves(x), labels=y)),
    "Dataset of pairs": (
        nets.OneDictionary,
        lambda x, y: StackDataset(StackDataset(**halves(x)), y),
    ),
    "logits": (nets.WithLogits, lambda x, y: (x, y)),
    "log_softmax": (nets.LogSoftmax, lambda x, y: (x, y)),
    "other names": (partial(nets.Parts, "backbone", "fc"), lambda x, y: (x, y)),
}


@pytest.mark.parametrize(("form", "method"), rotation(FORMS, ON_VECTORS))
def test_the_form_of_inputs_outputs_and_names_changes_no_number(form, method):
    build, reshape = FORMS[form]
    assert_twins(Trial(build, method, reshape), Trial(nets.Parts, method), 1e-4)


MASKED = {
    "dictionary": lambda x, y: ({"attention_mask": x > 0, "input_ids": x}, y),
    "tuple": lambda x, y: ((x, x > 0), y),
    "Dataset": lambda x, y: StackDataset(input_ids=x, attention_mask=(x > 0).long(), labels=y),
}


@pytest.mark.parametrize(
    ("form", "method"), rotation(MASKED, [n for n in ON_TOKENS if n != "ngram-mix"])
)
def test_next_tokens_may_come_with_an_attention_mask(form, method):
    masked = Trial(nets.LanguageModel, method, MASKED[form], "lstm")
    assert_twins(masked, Trial(nets.LanguageModel, method, kind="lstm"))


@pytest.mark.parametrize(("head", "kept"), [(None, 4), ("classifier.2", 2)])
def test_the_largest_head_is_found_unless_another_is_named(head, kept):
    trial = Trial(nets.Parts, "fedper", head=head)
    still = [name for name, t in trial.initial.items() if torch.equal(t, trial.weights[name])]
    assert still == list(trial.initial)[-kept:]


@pytest.mark.parametrize("head", ["encoder", "classifier.0", "nowhere"])
def test_a_named_head_must_give_the_outputs(head):
    with pytest.raises(BadInputError, match=f"head: `{head}` is not a submodule that gives"):
        Trial(nets.Parts, "fedper", head=head)


@methods("fedavg-ft", "pl")
def test_a_layer_in_eval_stays_there_and_its_statistics_do_not_move(method, tmp_path):
    modes = set()

    def watched():
        model = nets.with_a_layer_in_eval()
        for layer in model[1:3]:
            layer.register_forward_pre_hook(lambda own, _: modes.add(own.training))
        return model

    trial = Trial(watched, method, state_dir=tmp_path)
    assert modes == {False} and trial.model[0].training
    for name in ("1.running_mean", "1.running_var", "1.num_batches_tracked"):
        assert name not in trial.names_sent()
        model = trial.loaded(tmp_path, "0")
        for state in (trial.weights, getattr(model, "network", model).state_dict()):
            assert torch.equal(state[name], trial.initial[name])


FROZEN = {"lora": lambda: nets.plain(nets.LoRA(16)), "encoder": nets.frozen_encoder}


@pytest.mark.parametrize(
    ("network", "method"), rotation(FROZEN, ON_VECTORS, ("fedavg-ft", "fedper"))
)
def test_frozen_weights_are_never_sent_and_are_saved_once(network, method, tmp_path, caplog):
    trial = Trial(FROZEN[network], method, state_dir=tmp_path)
    own = dict(trial.model.named_parameters())
    frozen = {name: own.pop(name).detach() for name in list(own) if not own[name].requires_grad}
    assert not [sent for sent in trial.names_sent() if sent.rpartition("/")[2] in frozen]
    assert_same({name: trial.weights[name] for name in frozen}, frozen)
    if method in ("fedavg-ft", "fedmaml", "fedper-meta", "ditto"):
        metrics = trial.result.train_metrics_clientapp[1]
        assert metrics["bytes_up"] == metrics["bytes_down"] == 3 * tensor_bytes(own)
    saved = [name for path in tmp_path.rglob("*.safetensors") for name in load_tensors(path, "")[0]]
    assert sorted(name for name in saved if name.endswith(tuple(frozen))) == sorted(frozen)
    trial.check_saved_models(tmp_path)
    assert "frozen weights differ" not in caplog.text


@methods("fedmaml", "knn-per")
def test_the_servers_frozen_weights_are_used_where_a_nodes_differ(method, tmp_path, caplog):
    agreeing = Trial(FROZEN["lora"], method, rounds=2)
    differing = Trial(FROZEN["lora"], method, rounds=2, node_seed=1, state_dir=tmp_path)
    assert_twins(agreeing, differing, 0)
    assert caplog.text.count("frozen weights differ") == 1
    assert_same(dict(differing.model.state_dict()), dict(seeded(FROZEN["lora"], 1).state_dict()))
    differing.check_saved_models(tmp_path)


@pytest.mark.parametrize("network", ["weight_norm", "query"])
def test_their_flops_are_counted(network, monkeypatch):
    monkeypatch.undo()  # of `made_up_flops`
    assert Trial(NETWORKS[network], "fedavg-ft").result.train_metrics_clientapp[1]["flops"] > 10_000
