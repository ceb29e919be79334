import json
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from experiments.running import command
from fitting.making import TINY
from helpers import manifest, run
from PIL import Image
from sites.together import Together

import fedpersonal
from fedpersonal.config.files import read_experiment
from fedpersonal.config.models import DEFAULT_ENCODERS
from fedpersonal.errors import BadInputError
from fedpersonal.fitting.api import check, train
from fedpersonal.pretrained.encoders import load_encoder
from fedpersonal.pretrained.hub import locate
from fedpersonal.report.fit.answer import answer
from fedpersonal.report.results import read_results

pytestmark = pytest.mark.usefixtures("made_up_flops")
COLUMNS = {"user": "who", "label": "mood"}
COLOURS = {"red": (200, 40, 40), "blue": (40, 40, 200)}


def write_photos(root, users, count=5, seed=0):
    random = np.random.default_rng(seed)
    for user in users:
        for label, colour in COLOURS.items():
            (folder := root / user / label).mkdir(parents=True)
            for number in range(count):
                noise = random.integers(-40, 40, (*random.integers(40, 90, 2), 3))
                Image.fromarray((colour + noise).astype(np.uint8)).save(folder / f"{number}.png")
    return root


def messages(users=("ann", "bob"), rows=30, seed=0):
    random, words = np.random.default_rng(seed), ["it", "was", "so", "very", "truly", "all"]
    moods = random.choice(["good", "bad"], len(users) * rows)
    return pd.DataFrame(
        {
            "who": np.repeat(users, rows),
            "age": random.normal(size=len(moods)).round(2),
            "shop": random.choice(["north", "south"], len(moods)),
            "said": [" ".join([*random.choice(words, 4), mood]) for mood in moods],
            "mood": moods,
        }
    )


def test_photos_are_fitted_predicted_and_adapted_at_their_real_size(images, tmp_path, embedded):
    photos, out = write_photos(tmp_path / "photos", ["ann", "bob"]), tmp_path / "fit"
    arguments = "fit", photos, "--encoder", images.removeprefix("hf:"), "--out", out
    assert f"Encoder:    {images}" in command(*arguments, "--check").output
    assert len(embedded) <= 2  # the made-up images that give the width
    result = command(*arguments)
    assert result.exit_code == 0 and "would probably help" not in result.output
    assert [m.name for m in read_experiment(out / "config.yaml").methods][-1] == "lda"

    new = write_photos(tmp_path / "new", ["ann", "cy"], 3, seed=1)
    files = sorted(new.rglob("*.png"))
    inputs = fedpersonal.encode(out, new)
    torch.testing.assert_close(inputs, load_encoder(images).embed(map(Image.open, files)))
    assert list(fedpersonal.adapt(out, new)) == ["cy"]
    found = fedpersonal.predict(out, new)
    assert found["prediction"] == [file.parent.name for file in files]
    chances = fedpersonal.load_model(out, "cy")(inputs[6:]).softmax(1).amax(1)
    assert found["probability"][6:] == pytest.approx(chances.tolist(), abs=1e-5)


def test_a_photo_is_embedded_upright_on_white_and_by_its_content(images, tmp_path):
    photos = write_photos(tmp_path / "photos", ["ann"])
    out = train(photos, {"encoder": images}, tmp_path / "fit", [], report=False)
    (new := tmp_path / "new/ann").mkdir(parents=True)
    upright, exif = Image.open(photos / "ann/red/0.png"), Image.Exif()
    exif[0x0112] = 6
    upright.rotate(90, expand=True).save(new / "a.png", exif=exif)
    Image.new("RGBA", (30, 30)).save(new / "b.png")
    wanted = load_encoder(images).embed([upright, Image.new("RGB", (30, 30), "white")])
    torch.testing.assert_close(fedpersonal.encode(out, new.parent), wanted)
    Image.new("RGB", (30, 30)).save(new / "b.png", transparency=(0, 0, 0))
    torch.testing.assert_close(fedpersonal.encode(out, new.parent), wanted)
    upright.save(new / "b.png")
    torch.testing.assert_close(fedpersonal.encode(out, new.parent), wanted[[0, 0]])


def test_text_numbers_and_categories_are_inputs_together(
    texts, tmp_path, monkeypatch, data_folder, capsys
):
    monkeypatch.setitem(DEFAULT_ENCODERS, "text", texts)
    rows = messages()
    out = train(rows, COLUMNS | {"encoder": "auto"}, tmp_path / "fit", TINY, report=False)
    book = json.loads((out / "codebook.json").read_text())
    assert book["encoder"] == [texts, locate(texts).revision, None, 16]
    new = messages(["ann"], 4, seed=1).assign(said=["so good", None, "so bad", "so good"])
    inputs = fedpersonal.encode(out, new)
    assert inputs[:, 1:3].sum(1).tolist() == [1] * 4 and inputs[:, 0].std() > 0
    wanted = load_encoder(texts).embed(["so good", "", "so bad", "so good"])
    torch.testing.assert_close(inputs[:, 3:19], wanted)
    assert fedpersonal.predict(out, new).prediction[[0, 2]].tolist() == ["good", "bad"]

    # Another machine's embeddings differ in their last digits.
    shutil.rmtree(data_folder)
    monkeypatch.setattr("fedpersonal.pretrained.encoders.LENGTH", 4.00001)
    fedpersonal.adapt(out, rows, append=True)
    assert "Left out 60 row(s) that the fit has already" in capsys.readouterr().out


def test_a_fit_refuses_an_encoder_that_has_changed(texts, tmp_path, data_folder):
    folder = shutil.copytree(texts.removeprefix("hf:"), tmp_path / "model")
    fit = messages(), COLUMNS | {"encoder": str(folder)}, tmp_path / "fit", ["methods=[]"]
    out = train(*fit, report=False)
    (folder / "sentence_bert_config.json").write_text('{"max_seq_length": 8}')
    with pytest.raises(BadInputError, match="its files have changed since the revision"):
        fedpersonal.predict(out, messages(seed=1))
    with pytest.raises(BadInputError, match="or with another revision of its encoder"):
        train(*fit)


def test_without_an_encoder_nothing_is_loaded_and_the_answer_hints_at_one(tmp_path, embedded):
    def hints(rows, name):
        out = train(rows, COLUMNS, tmp_path / name, ["methods=[]"], report=False)
        return "--encoder auto" in answer(read_results(out))[-1]

    assert hints(messages(), "text") and not hints(messages().drop(columns="said"), "numbers")
    assert embedded == []


def test_an_encoder_needs_something_to_read(images, texts):
    numbers = messages().drop(columns="said")
    with pytest.raises(BadInputError, match=r"the data has neither.*dataset\.types"):
        check(numbers, COLUMNS | {"encoder": texts}, [])
    assert check(numbers, COLUMNS | {"encoder": "auto"}, []) == check(numbers, COLUMNS, [])
    with pytest.raises(BadInputError, match="reads images, and the data has text"):
        check(messages(), COLUMNS | {"encoder": images}, [])


def test_a_language_model_without_an_adapter_is_told_of_one(language, tmp_path):
    for user in ("ann", "bob"):
        (tmp_path / f"{user}.txt").write_text("to be or not\n" * 60)
    with pytest.raises(BadInputError, match=f"model.name={language} --set model.adapter=lora"):
        check(tmp_path, {}, [f"model.name={language}"])


def test_a_pretrained_model_does_not_silently_overrule_the_encoder(images, texts, tmp_path):
    photos, model = write_photos(tmp_path / "photos", ["ann"]), f"model.name={images}"
    with pytest.raises(BadInputError, match=f"the encoder's name is {texts}, but"):
        check(photos, {"encoder": texts}, [model])
    with pytest.raises(BadInputError, match=r"set model\.image_size instead"):
        check(photos, {}, [model, "dataset.encoder.image_size=8"])
    assert "at 8 pixels" in "".join(
        check(photos, {"encoder": "auto"}, [model, "model.image_size=8"])
    )


def test_a_pretrained_model_embeds_own_data_in_an_experiment(images, tmp_path):
    photos = write_photos(tmp_path / "photos", ["ann", "bob"])
    settings = f"dataset={{name: own, path: '{photos}'}}", f"model={images}", "users_per_round=2"
    sweep = "sweep={model.image_size: [8, 16]}"
    out = run(tmp_path / "run", *settings, sweep, "methods=[fedavg-ft]", "rounds=1")
    assert [trial.encoder.image_size for trial in read_results(out).manifest.cells] == [8, 16]
    trials = read_experiment(out / "config.yaml").trials
    assert [trial.settings.dataset.encoder.image_size for trial in trials] == [8, 16]


def test_sites_embed_their_own_photos_with_an_encoder_that_they_allow(images, tmp_path):
    files = {
        name: write_photos(tmp_path / "data" / name, [f"{name}-user"], 8, seed)
        for seed, name in enumerate(["north", "south"])
    }
    arguments = tmp_path, files, [], {"encoder": images}
    with pytest.raises(BadInputError, match=f"join with --imports {images}"):
        Together(*arguments, north={"imports": [images]})
    together = Together(*arguments, **{name: {"imports": [images]} for name in files}).run()
    found = fedpersonal.predict(tmp_path / "south", files["south"])
    assert found["prediction"] == ["blue"] * 8 + ["red"] * 8
    own = fedpersonal.encode(tmp_path / "south", files["south"]).numpy()
    assert not any(row.tobytes() in together.sent for row in own)


def test_a_private_fit_of_photos_releases_the_statistics_once(images, tmp_path):
    photos = write_photos(tmp_path / "photos", ["ann", "bob"])
    settings = ["privacy.epsilon=1", "dataset.declared.classes=[red, blue]"]
    out = train(photos, {"encoder": images}, tmp_path / "fit", settings, report=False)
    assert [own["steps"] for own in manifest(out)["privacy"]["releases"]] == [1]
    first = manifest(out)
    for update in (False, True):  # the same fit again goes on from what it has
        train(photos, {"encoder": images}, out, settings, report=False, update=update)
        assert manifest(out) == first
    assert fedpersonal.predict(out, photos)["prediction"] == (["blue"] * 5 + ["red"] * 5) * 2
