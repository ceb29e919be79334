"""The plug-ins on models of `transformers` and `peft` as they come."""

import copy

import pytest
import torch
from flwr.app import ArrayRecord
from flwr.clientapp import ClientApp
from helpers import assert_same, task_of

import fedpersonal
from fedpersonal import protocol
from fedpersonal.clients import UserData, serve, user_models
from fedpersonal.core.learner import Learner
from fedpersonal.core.network import Network
from fedpersonal.datasets import InMemoryDataset
from fedpersonal.runtime.inline import InlineGrid
from fedpersonal.strategies import PersonalizedStrategy

transformers, peft = map(pytest.importorskip, ("transformers", "peft"))

pytestmark = pytest.mark.usefixtures("made_up_flops")

VOCABULARY, LENGTH = 20, 6


def classifier(seed=0):
    """As if it were loaded: the same encoder everywhere, under a head that each draws anew."""
    sizes = {"hidden_size": 8, "intermediate_size": 12, "num_attention_heads": 2}
    config = transformers.BertConfig(
        vocab_size=VOCABULARY, num_hidden_layers=1, initializer_range=0.3, **sizes
    )
    torch.manual_seed(0)
    model = transformers.BertForSequenceClassification(config).eval()
    torch.manual_seed(seed)
    model.classifier.reset_parameters()
    return model


def language_model():
    torch.manual_seed(0)
    sizes = {"n_embd": 8, "n_layer": 1, "n_head": 2, "bos_token_id": 0, "eos_token_id": 0}
    config = transformers.GPT2Config(vocab_size=VOCABULARY, initializer_range=0.3, **sizes)
    return transformers.GPT2LMHeadModel(config).eval()


def with_lora(seed=0):
    return peft.get_peft_model(classifier(seed), peft.LoraConfig(task_type="SEQ_CLS", r=2))


def batch(count, seed, labelled=True):
    generator = torch.Generator().manual_seed(seed)
    ids = torch.randint(1, VOCABULARY, (count, LENGTH), generator=generator)
    mask = torch.arange(LENGTH) < torch.randint(2, LENGTH + 1, (count, 1), generator=generator)
    labels = {"labels": ids[:, 0] % 2} if labelled else {}
    columns = {"input_ids": ids * mask, "attention_mask": mask.long(), **labels}
    return transformers.BatchEncoding(columns)


class App:
    """Each of two nodes builds its model from a seed of its own."""

    def __init__(self, build, method, arrays, labelled=True, metrics=None, **serving):
        self.sent, models = [], [build(1), build(2)]

        def record(message, context, call_next):
            reply = call_next(message, context)
            if task_of(message) != protocol.REGISTER:
                tensors = (protocol.read_tensors(each.content) for each in (message, reply))
                self.sent.append((task_of(message), *tensors))
            return reply

        def data(context):
            at = context.node_config["partition-id"]
            return UserData(*(batch(n, n + at, labelled) for n in (16 + 8 * at, 8, 9)))

        app = ClientApp(mods=[record])
        serve(app, lambda context: models[context.node_config["partition-id"]], data, **serving)
        strategy, grid = PersonalizedStrategy(method, metrics=metrics), InlineGrid(app, 2)
        result = strategy.start(grid, ArrayRecord(arrays), 1)
        self.weights = dict(result.arrays.to_torch_state_dict())
        self.scores = strategy.personalize(grid, result.arrays)

    def names(self, task=None):
        return {n for own, *both in self.sent if task in (None, own) for way in both for n in way}


def trainable(model):
    return {name: w.detach() for name, w in model.named_parameters() if w.requires_grad}


@pytest.mark.parametrize(
    ("method", "whole"), [("fedavg-ft", True), ("fedper", False), ("afml", True), ("lora", False)]
)
def test_of_a_peft_model_only_what_trains_is_sent(method, whole, tmp_path, caplog):
    model = with_lora()
    arrays = model.state_dict() if whole else trainable(model)
    app = App(with_lora, method, arrays, state_dir=tmp_path)
    assert app.names() & model.state_dict().keys() == trainable(model).keys()
    assert "frozen weights differ" not in caplog.text
    own, rows = fedpersonal.load_model(tmp_path, "0", network=with_lora(3)), batch(9, 9)
    right = own(**rows).logits.argmax(1) == rows["labels"]
    assert app.scores["0"] == pytest.approx(float(right.float().mean()))


def test_only_the_frozen_tensors_that_differ_travel(caplog):
    def with_frozen_a(seed):
        model = with_lora(seed)
        for name, weight in model.named_parameters():
            weight.requires_grad &= "lora_A" not in name
        return model

    model = with_frozen_a(0)
    app = App(with_frozen_a, "fedavg-ft", model.state_dict())
    assert app.names() == trainable(with_lora()).keys()
    assert "lora_A.default.weight` does" in caplog.text


def test_the_shared_update_is_the_mean_of_the_users_updates():
    def products(weights, first):
        """BA of each layer. A user who does not upload A has the `first`."""
        weights = first | weights
        return {n: t @ weights[n.replace("_B", "_A")] for n, t in weights.items() if "lora_B" in n}

    def error(method):
        first = trainable(with_lora())
        app = App(with_lora, method, first)
        ups = [up for task, _, up in app.sent if task == protocol.TRAIN]
        assert any("lora_A" in name for name in ups[0]) == (method["name"] == "fedavg-ft")
        small, large = (products(up, first) for up in ups)  # of 16 rows and of 24
        shared = products(app.weights, first)
        return max(
            float((0.4 * small[n] + 0.6 * large[n] - t).norm() / t.norm())
            for n, t in shared.items()
        )

    assert error({"name": "ffa-lora", "rate": 0.05}) < 1e-6
    assert error({"name": "fedavg-ft", "local_rate": 1.0}) > 1e-3


@pytest.mark.parametrize("labels", ["none", "as given", "masked"])
def test_a_language_models_loss_is_its_own(labels):
    model, rows = language_model(), batch(7, 0, labelled=False)
    masked = rows["input_ids"].where(rows["attention_mask"].bool(), -100)
    given = {"none": {}, "as given": {"labels": rows["input_ids"]}, "masked": {"labels": masked}}
    expected = model(**rows, labels=masked).loss
    data = InMemoryDataset({"ann": UserData({**rows, **given[labels]})}, "next-token")
    model.training = True  # without its layers, which have dropout
    network = Network(model, data.example(), data.schema.fields)
    loss = Learner(network, data.schema.task).loss(network.weights(), data.load(0).train.all)
    torch.testing.assert_close(loss, expected.detach())


@pytest.mark.parametrize("at_once", [2**24, 2 * LENGTH * VOCABULARY])
def test_a_language_models_perplexity_leaves_out_padding(at_once, tmp_path, monkeypatch):
    monkeypatch.setattr(user_models, "OUTPUTS_AT_ONCE", at_once)
    model = language_model()
    app = App(
        lambda seed: copy.deepcopy(model),
        {"name": "fedavg-ft", "local_epochs": 1},
        model.state_dict(),
        labelled=False,
        metrics=["perplexity", "accuracy", "top-5"],
        task="next-token",
        state_dir=tmp_path,
    )
    own, rows = fedpersonal.load_model(tmp_path, "0", network=model), batch(9, 9, labelled=False)
    loss = own(**rows, labels=rows["input_ids"].where(rows["attention_mask"].bool(), -100)).loss
    assert app.scores["0"] == pytest.approx(loss.exp().item(), rel=1e-5)


def test_a_dataset_of_hugging_face_is_read_as_its_tensors():
    rows = batch(5, 0)
    columns = {key.removesuffix("s") if key == "labels" else key: rows[key] for key in rows}
    table = pytest.importorskip("datasets").Dataset.from_dict(columns)
    found, expected = (
        vars(InMemoryDataset({"ann": UserData(each)}).load(0).train.all) for each in (table, rows)
    )
    assert_same(found, expected)


@pytest.mark.parametrize(
    ("columns", "cause"),
    [
        ({"input_ids": [[1, 2], [3]], "labels": [0, 1]}, "`input_ids` is not an array.*pad"),
        ({"text": ["a", "b"], "labels": [0, 1]}, "`text` is not an array.*remove it"),
        ({"input_ids": [[1], [3]]}, "no `labels`"),
    ],
)
def test_a_dictionary_that_no_model_could_read_is_refused(columns, cause):
    with pytest.raises(fedpersonal.BadInputError, match=cause):
        InMemoryDataset({"ann": UserData(columns)})


def test_lora_refuses_a_model_without_an_adapter():
    with pytest.raises(fedpersonal.BadInputError, match="`lora` needs a network with an adapter"):
        App(classifier, "lora", classifier().state_dict())
