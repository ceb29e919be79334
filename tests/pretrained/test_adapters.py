"""Adapters in tiny pretrained models: against stock `peft`, and in runs and fits."""

import copy
import json
import random
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from experiments.running import command
from helpers import assert_same, history, manifest, run, saved_tensors, user_rows
from peft import AutoPeftModelForCausalLM, PeftModel
from PIL import Image
from pretrained import tiny
from safetensors.torch import load_file
from tokenizers import Tokenizer

import fedpersonal
from fedpersonal import BadInputError, load_model
from fedpersonal.config.files import read_experiment
from fedpersonal.core.examples import Examples, TrainRows
from fedpersonal.core.inputs import blank_row
from fedpersonal.core.learner import Learner
from fedpersonal.datasets.embedded import as_model_reads
from fedpersonal.datasets.loader import load_dataset
from fedpersonal.datasets.shards import Shard
from fedpersonal.deployment.shards import write_shards
from fedpersonal.experiments.launch import launch
from fedpersonal.exporting.adapters import HEAD, save_for_peft
from fedpersonal.exporting.pretrained import write_tokenizer
from fedpersonal.fitting.fitted import Fitted
from fedpersonal.fitting.texts import plan_texts
from fedpersonal.methods import Client, Method
from fedpersonal.models.factory import initial_network
from fedpersonal.pretrained.encoders import load_encoder
from fedpersonal.schema import EncoderInfo, Schema, Task

pytestmark = pytest.mark.usefixtures("made_up_flops")

WORDS = {"ann": "ab cd", "bob": "ab ef", "cleo": "ab gh"}


def folder_of(name):
    return name.removeprefix("hf:")


def network_in(name, task, shape, outputs, **arguments):
    schema = Schema(task, shape, outputs, base=EncoderInfo(name, None, None, 0))
    arguments = {"name": "adapted", "rank": 2} | arguments
    return initial_network(schema, 0, arguments, blank_row(schema)), schema


def trained(network):
    """Its module, with no weight at zero."""
    torch.manual_seed(0)
    for name in network.trainable:
        torch.nn.init.normal_(network.module.get_parameter(name), std=0.2)
    return network.module


def write_texts(folder):
    folder.mkdir()
    for user, words in WORDS.items():
        draw = random.Random(user)
        (folder / f"{user}.txt").write_text(" ".join(draw.choices(words.split(), k=150)))
    return folder


@pytest.fixture
def stories(tmp_path):
    return write_texts(tmp_path / "stories")


def resnet(folder):
    tiny.image_model(folder)  # for its preprocessing
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8, 8], depths=[1, 1])
    transformers.ResNetModel(config).save_pretrained(folder)
    return f"hf:{folder}"


@pytest.mark.parametrize("kind", ["dense", "convolutions"])
def test_an_encoders_adapter_and_head_open_with_stock_peft(kind, images, tmp_path):
    name = images if kind == "dense" else resnet(tmp_path / "resnet")
    model = trained(network_in(name, Task.CLASSIFICATION, (3, 16, 16), 4)[0])
    save_for_peft(model, tmp_path / "out")
    stock = transformers.AutoModel.from_pretrained(folder_of(name))
    pixels = torch.rand(5, 3, 16, 16)
    mean, deviation = torch.tensor([[0.4, 0.5, 0.6], [0.2, 0.25, 0.3]])[..., None, None]
    outputs = PeftModel.from_pretrained(stock, tmp_path / "out")((pixels - mean) / deviation)
    pooled = outputs.last_hidden_state[:, 0] if kind == "dense" else outputs.pooler_output
    embeddings = torch.nn.functional.normalize(pooled.flatten(1))
    expected = torch.nn.functional.linear(embeddings, **load_file(tmp_path / "out" / HEAD))
    for own in (model, model.merged()):
        torch.testing.assert_close(own(pixels * 4 - 2), expected, atol=1e-4, rtol=0)


def test_adapters_share_one_base_and_leave_it_as_it_was(images):
    encoder, picture = load_encoder(images), Image.new("RGB", (20, 20), "red")
    before, weights = encoder.embed([picture]), copy.deepcopy(encoder.state_dict())
    first, second = (network_in(images, Task.CLASSIFICATION, (1, 8, 8), 4)[0] for _ in range(2))
    trained(first)(torch.rand(2, 1, 8, 8)), first.module.merged()
    assert first.module.base is second.module.base is encoder
    assert_same(first.frozen, second.frozen)
    assert {name.rpartition(".")[2] for name in first.frozen} == {"lora_A"}
    assert_same(encoder.state_dict(), weights)
    assert torch.equal(encoder.embed([picture]), before)


def test_target_modules_choose_the_layers(language):
    def paths(*targets):
        found = network_in(language, Task.NEXT_TOKEN, (4,), 9, target_modules=targets)[0]
        return [path.removeprefix("transformer.h.0.") for path in found.module.paths]

    assert paths() == ["attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj"]
    assert paths("mlp.c_proj", "c_attn") == ["attn.c_attn", "mlp.c_proj"]
    with pytest.raises(BadInputError, match="no layer `attn_c`; did you mean `c_attn`"):
        paths("attn_c")


@pytest.mark.parametrize("pays", [True, False])
def test_a_user_keeps_both_factors_only_where_validation_says_so(pays, language):
    network, schema = network_in(language, Task.NEXT_TOKEN, (4,), 9)
    rows = Examples(torch.full((8, 4), 5), torch.full((8, 4), 6))
    stocks_answers = network(network.weights(), rows.inputs).argmax(-1)
    checks = rows if pays else Examples(rows.inputs, stocks_answers)
    learner, generator = Learner(network, schema.task), torch.Generator()
    client = Client(learner, network.weights(), TrainRows(rows, 4), generator, schema)
    client = Client(**vars(client) | {"validation": checks})
    own = next(Method.resolve({"name": "lora", "epochs": 3, "rate": 0.03}).personalize(client))
    assert own.keys() == (network.module.state_dict().keys() if pays else set())


@pytest.fixture(scope="module")
def fitted(language, tmp_path_factory):
    home = tmp_path_factory.mktemp("fit")
    settings = {"model.name": language, "model.adapter": "lora", "dataset.window": 8, "rounds": 3}
    settings |= {f"methods.{label}.rate": 0.03 for label in ("shared", "lora")}
    settings |= {"methods.local.epochs": 1, "methods.lora.epochs": 2}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("fedpersonal.clients.flops.UpdateCost._probe", lambda *_: 1)
        patch.setattr("fedpersonal.experiments.runner.write_report", lambda _: None)
        return fedpersonal.fit(write_texts(home / "stories"), out=home / "out", settings=settings)


def perplexities(folder, method):
    rows = (r for r in user_rows(folder) if (r["method"], r["metric"]) == (method, "perplexity"))
    return {row["user"]: float(row["value"]) for row in rows}


def test_a_fit_on_texts_gives_perplexities_that_stock_peft_confirms(fitted, language, tmp_path):
    stock, shared, own = (perplexities(fitted, label) for label in ("stock", "shared", "lora"))
    assert all(own[user] < shared[user] < stock[user] for user in WORDS)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder_of(language))
    tokens = tokenizer((fitted.parent / "stories/bob.txt").read_text())["input_ids"]
    test = torch.tensor(tokens[: 33 * 9]).view(33, 9)[-7:]
    for _ in range(2):  # the second takes the first one's place
        out = fedpersonal.export(fitted, "bob", out=tmp_path / "bob", format="peft")
    with pytest.raises(BadInputError, match="holds other files"):
        fedpersonal.export(fitted, "bob", out=tmp_path, format="peft")
    adapted = AutoPeftModelForCausalLM.from_pretrained(out)
    assert adapted(test, labels=test).loss.exp().item() == pytest.approx(own["bob"], rel=1e-4)
    with adapted.disable_adapter():
        assert adapted(test, labels=test).loss.exp().item() == pytest.approx(stock["bob"], rel=1e-4)


def test_only_b_is_sent_and_no_file_holds_the_base(fitted, language):
    shared, own = (load_model(fitted, user).state_dict() for user in (None, "ann"))
    assert not any(torch.equal(own[name], shared[name]) for name in shared)
    sent = sum(tensor.nbytes for name, tensor in shared.items() if "lora_B" in name)
    lines = [line for line in history(fitted) if line["method"] == "shared"]
    assert {(line["bytes_up"], line["bytes_down"]) for line in lines} == {(3 * sent, 3 * sent)}
    assert all(line["message_bytes_down"] < sent + 3000 for line in lines)
    saved = saved_tensors(fitted) | saved_tensors(fitted, "checkpoints")
    assert {name.rpartition(".")[2] for name in saved} == {"lora_A", "lora_B"}
    assert manifest(fitted)["cells"][0]["encoder"][0] == language


def test_predict_gives_each_tokens_successors_by_its_users_model(fitted, tmp_path):
    for user in ("bob", "dirk"):
        (tmp_path / f"{user}.txt").write_text("ab ef ab ab ef ef e")
    found = fedpersonal.predict(fitted, tmp_path)
    assert found["user"] == ["bob"] * 13 + ["dirk"] * 13
    assert [bool(note) for note in found["note"]] == [False] * 13 + [True] * 13
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        folder_of(load_model(fitted).schema.base.name)
    )
    last = torch.tensor([tokenizer("ab ef ab ab ef ef e")["input_ids"][-8:]])
    for user, row in (("bob", 12), (None, 25)):
        chances = load_model(fitted, user)(last)[0, -1].softmax(0)
        assert found["prediction"][row] == tokenizer.decode([chances.argmax()])
        assert found["probability"][row] == pytest.approx(chances.max().item(), abs=1e-6)


def test_a_language_models_fit_says_what_it_cannot_do(fitted, stories, tmp_path):
    (tmp_path / "dirk.txt").write_text("ab")
    said = command("predict", fitted, tmp_path).output
    assert "unknown user" in said and "fedpersonal adapt" not in said
    with pytest.raises(BadInputError, match="takes no more texts"):
        fedpersonal.adapt(fitted, stories)
    with pytest.raises(BadInputError, match="takes no more texts"):
        fedpersonal.fit(stories, out=fitted, update=True)


def test_a_fit_on_photos_keeps_an_adapter_for_each_user(images, tmp_path, capsys):
    draw = np.random.default_rng(0)
    for user, colours in {
        "ann": ("red", "blue"),
        "bob": ("blue", "red"),
        "new": ("red", "blue"),
    }.items():
        for label, colour in zip(("cat", "dog"), colours, strict=True):
            (folder := tmp_path / ("more" if user == "new" else "photos") / user / label).mkdir(
                parents=True
            )
            for number in range(10):
                plain = np.asarray(Image.new("RGB", (30, 24), colour)) // 2
                Image.fromarray(plain + draw.integers(100, size=plain.shape, dtype=np.uint8)).save(
                    folder / f"{number}.png"
                )
    settings = {"model": {"name": images, "adapter": "lora", "image_size": 16}, "rounds": 2}
    settings |= {"methods.lora.rate": 0.01, "methods.lora.epochs": 1, "methods.local.epochs": 1}
    out = fedpersonal.fit(tmp_path / "photos", out=tmp_path / "out", settings=settings)
    assert "--encoder" not in capsys.readouterr().out  # which such a fit would refuse
    fedpersonal.adapt(out, tmp_path / "more")
    for data in ("photos", "more"):
        found = fedpersonal.predict(out, tmp_path / data)
        assert found["prediction"] == [file.split("/")[-2] for file in found["file"]]
    assert json.loads((out / "codebook.json").read_text())["input_shape"] == [3, 16, 16]
    assert not [name for name in saved_tensors(out) if "attention" in name]


@pytest.fixture(scope="module")
def table(texts, tmp_path_factory):
    """A label that needs the text and the number, and a fit of it."""
    draw, home = random.Random(0), tmp_path_factory.mktemp("table")
    rows = []
    for user in ["ann", "bob"] * 30:
        word, size = draw.choice(["zzzz zz", "qq qqqq"]), draw.uniform(1, 2) * draw.choice([-1, 1])
        note = f"{word} {'abc ' * draw.randint(1, 3)}{draw.randint(0, 99)}"
        rows.append({"user": user, "note": note, "size": size, "label": f"{word[0]}{size > 0}"})
    settings = {"model": {"name": texts, "adapter": "lora"}, "dataset.types.note": "text"}
    settings |= {"dataset.ngrams": False, "rounds": 6, "methods.shared.rate": 0.05}
    settings |= {"methods.lora.epochs": 1, "methods.local.epochs": 0}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FEDPERSONAL_DATA", str(home / "data"))
        patch.setattr("fedpersonal.clients.flops.UpdateCost._probe", lambda *_: 1)
        patch.setattr("fedpersonal.fitting.selection.write_report", lambda _: None)
        frame = pd.DataFrame(rows)
        return frame, fedpersonal.fit(
            frame, user="user", label="label", out=home / "out", settings=settings
        )


def test_a_fit_on_a_table_reads_its_text_and_its_numbers(table, texts, tmp_path):
    frame, out = table
    right = fedpersonal.predict(out, frame)["prediction"] == frame["label"]
    assert right.mean() > 0.8  # either alone tells half
    folder = fedpersonal.export(out, out=tmp_path / "shared", format="peft")
    stock = PeftModel.from_pretrained(
        transformers.AutoModel.from_pretrained(folder_of(texts)), folder
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder_of(texts))
    inputs = fedpersonal.encode(out, frame[:6])
    means = [
        stock(torch.tensor([tokenizer(note)["input_ids"]])).last_hidden_state.mean(1)
        for note in frame["note"][:6]
    ]
    features = torch.cat([torch.nn.functional.normalize(torch.cat(means)), inputs[:, :1]], 1)
    expected = torch.nn.functional.linear(features, **load_file(folder / HEAD))
    torch.testing.assert_close(load_model(out)(inputs), expected, atol=1e-4, rtol=0)


def test_an_exports_tokenizer_ends_a_long_text_as_the_fit_does(table, tmp_path):
    frame, out = table
    write_tokenizer(Fitted(out).book.data_schema, tmp_path / "tokenizer.json")
    found = Tokenizer.from_file(str(tmp_path / "tokenizer.json")).encode(note := "long " * 99).ids
    assert found == fedpersonal.encode(out, frame[:1].assign(note=note))[0, 1:].tolist()


@pytest.mark.exhaustive
def test_such_a_model_is_exported_whole(table, tmp_path):
    about = fedpersonal.export(table[1], "ann", out=tmp_path / "ann") / "model.json"
    assert json.loads(about.read_text())["check"]["difference"] < 1e-4


def test_adapters_train_under_differential_privacy(stories, language, tmp_path):
    changes = ["privacy={epsilon: 8, unit: user}", "rounds=2", "runtime.engine=inline"]
    changes += ["methods.lora.epochs=1", "evaluation.populations=[seen]"]
    with patch("fedpersonal.experiments.runner.write_report"):
        folder = launch(on_texts(stories, language, *changes), tmp_path / "out")
    assert {row["user"] for row in user_rows(folder)} == WORDS.keys()
    assert all(own.lora_B.all() for own in load_model(folder).adapter)


def test_a_private_fit_on_texts_has_no_seed_and_tells_no_length(stories, language, tmp_path):
    changes = [f"model={{name: '{language}', adapter: lora}}", "dataset.window=8"]
    (longer := tmp_path / "longer").mkdir()
    for file in stories.iterdir():
        (longer / file.name).write_text(file.read_text() * 9)
    short, long = (
        plan_texts(each, {}, [*changes, "privacy.epsilon=4"])[0] for each in (stories, longer)
    )
    assert short.privacy.seeded is False
    assert short.model_dump(exclude={"dataset"}) == long.model_dump(exclude={"dataset"})


def test_any_method_trains_b_and_the_head_alone(images, tmp_path):
    folder = run(
        tmp_path / "run",
        f"model={{name: '{images}', adapter: lora, rank: 2}}",
        "dataset={name: digits, training_users: 4, validation_users: 1, unseen_users: 1,"
        " examples_per_user: 12, seen_test_examples: 2}",
        "methods=[afml, fedper]",
        "rounds=2",
    )
    first, second = (load_model(folder, method=label).state_dict() for label in ("afml", "fedper"))
    for name, tensor in first.items():
        assert torch.equal(tensor, second[name]) == ("lora_A" in name)


def on_texts(stories, model, *more):
    keys = [f"dataset={{name: texts, path: '{stories}', window: 8}}", "methods=[lora]"]
    keys += [f"model={{name: '{model}', adapter: lora}}", "users_per_round=2"]
    return read_experiment(None, [*keys, *more])


def tokens_of(experiment):
    job = experiment.trials[0].job
    return as_model_reads(load_dataset(job.dataset, 0), job)


def test_a_shard_holds_the_models_tokens(stories, language, tmp_path):
    experiment = on_texts(stories, language)
    (node,) = write_shards(experiment, 1, tmp_path / "federation")
    shard = as_model_reads(Shard(node / "shard.safetensors"), experiment.trials[0].job)
    assert shard.schema == tokens_of(experiment).schema
    assert_same(vars(shard.load(1).held_out), vars(tokens_of(experiment).load(1).held_out))


def test_a_user_with_too_few_tokens_is_left_out(stories, language, caplog):
    (stories / "dirk.txt").write_text("ab" + " " * 200 + "cd")
    assert {user.id for user in tokens_of(on_texts(stories, language)).users} == WORDS.keys()
    assert "under 36 tokens" in caplog.text and "dirk" in caplog.text


@pytest.mark.parametrize(
    ("model", "change", "cause"),
    [
        ("texts", "rounds=1", "is no causal language model"),
        ("language", "dataset.window=65", "reads at most 64 tokens"),
        ("language", "dataset.window=100", "no user has the 404 tokens"),
        ("language", "dataset=sinusoid", "rows of sinusoid are none of these"),
        ("language", "dataset=digits", "reads text, and the data has images"),
        ("language", "model=recurrent", "`lora` needs a network with an adapter"),
        ("language", "model={name: lstm, adapter: lora}", "`adapter` has no effect without"),
        ("language", "model={name: 'hf:a/b', rank: 2}", "`rank` has no effect without `adapter"),
    ],
)
def test_what_does_not_fit_is_refused(model, change, cause, stories, tmp_path, request):
    with pytest.raises(BadInputError, match=cause):
        launch(on_texts(stories, request.getfixturevalue(model), change), tmp_path / "out")
    assert not (tmp_path / "out").exists()
