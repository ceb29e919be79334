"""A pretrained model is in the graph, and its preprocessing beside it."""

import numpy as np
import pandas as pd
import pytest
import torch
from exporting.exports import assert_predicts_as_the_fit, assert_same, diary, opened
from PIL import Image
from pretrained import tiny
from releases import scenarios

import fedpersonal
from fedpersonal.exporting.predict import photos
from fedpersonal.exporting.pretrained import _geometry
from fedpersonal.fitting.api import train

pytestmark = pytest.mark.usefixtures("data_folder")
QUICK = ["rounds=2", "users_per_round=2", "evaluation.epochs=[1]", "runtime.engine=inline"]


def write_photos(folder):
    """Of many sizes. Some lie on their side, and some have 16 bits or are partly transparent."""
    random, exif = np.random.default_rng(0), Image.Exif()
    exif[0x0112] = 6
    for number in range(48):
        shade, size = number % 2, random.integers(3, 90, 2)
        values = random.integers(150, size=(*size, 4), dtype=np.uint8) + np.uint8(100 * shade)
        kind = [values, values[..., :3], values[..., 0].astype(np.uint16) * 99][number % 3]
        (own := folder / ("ann", "bo")[number // 24] / ("dark", "light")[shade]).mkdir(
            parents=True, exist_ok=True
        )
        Image.fromarray(kind).save(own / f"{number}.{('png', 'jpg')[number % 3 % 2]}", exif=exif)
    return folder


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("Bit", {"size": {"shortest_edge": 23}, "crop_size": {"height": 16, "width": 16}}),
        ("ViT", {"size": {"height": 12, "width": 18}}),
        ("ConvNext", {"size": {"shortest_edge": 20}, "crop_pct": 0.875}),
        ("ConvNext", {"size": {"shortest_edge": 384}}),
    ],
)
def test_photos_are_resized_as_the_encoders_own_processor_does(kind, options, tmp_path):
    import transformers

    processor = getattr(transformers, f"{kind}ImageProcessorPil")(**options)
    for size in [(31, 57), (64, 21), (9, 9)]:
        image = Image.fromarray(np.random.default_rng(0).integers(256, size=(*size, 3), dtype="u1"))
        image.save(file := tmp_path / "photo.png")
        (wanted,) = processor(image, do_rescale=False, do_normalize=False)["pixel_values"]
        about = {"shape": wanted.shape, "decode_side": 99, "grey_levels": None}
        assert np.array_equal(*photos([file], about | _geometry(processor), None), wanted)


@pytest.mark.exhaustive
def test_a_fit_of_photos_is_exported_with_its_encoder(tmp_path):
    data, encoder = write_photos(tmp_path / "photos"), tiny.image_model(tmp_path / "vit")
    fit = train(data, {}, tmp_path / "fit", {"dataset.encoder": encoder}, report=False)
    export = fedpersonal.export(fit, "bo", out=tmp_path / "export")
    predicted = pd.DataFrame(fedpersonal.predict(fit, data)).query("user == 'bo'")
    assert_same(opened(export).predict(list(predicted.file)), predicted)
    assert not any(str(tmp_path).encode() in file.read_bytes() for file in export.glob("*.*"))
    (cut := tmp_path / "cut.jpg").write_bytes((export / "example-5.jpg").read_bytes()[:-200])
    with pytest.raises(ValueError, match=r"cut\.jpg cannot be read as an image"):
        opened(export).predict([cut])


@pytest.mark.exhaustive
def test_a_table_with_two_texts_is_exported_with_its_encoder(tmp_path):
    rows = diary()[["person", "sleep", "note", "mood"]].assign(reply=diary(seed=1).note)
    settings = {"dataset.encoder": tiny.text_model(tmp_path / "bert"), "methods": ["mixed"]}
    fit = train(rows, {"user": "person", "label": "mood"}, tmp_path / "fit", settings, report=False)
    own = rows[rows.person == "bo"].reset_index(drop=True)
    own.loc[:2, "note"] = ["", "a", "longer than the encoder reads " * 9]
    assert_predicts_as_the_fit(fedpersonal.export(fit, "bo", out=tmp_path / "export"), fit, own)


@pytest.mark.exhaustive
@pytest.mark.parametrize("side", [8, 32])
def test_an_adapter_of_an_image_encoder_is_merged(tmp_path, side):
    data, name = write_photos(tmp_path / "photos"), tiny.image_model(tmp_path / "vit")
    dataset = f"dataset={{name: own, path: {data}, image_size: {side}}}"
    settings = [dataset, f"model={{name: '{name}', adapter: lora}}", "methods=[lora]", *QUICK]
    run = scenarios.run(tmp_path / "run", [*settings, "save_personal_models=[seen]"])
    model = fedpersonal.load_model(run, "bo")
    assert all(own.lora_B.any() for own in model.adapter)
    # It is kept only if it gives what this model does.
    export = opened(fedpersonal.export(run, "bo", out=tmp_path / "export"))
    pixels = 255 * torch.rand(5, 3, side, side)
    (found,) = export.session.run(None, {"pixels": pixels.numpy()})
    np.testing.assert_allclose(found, model(pixels / 255 * 4 - 2).softmax(1).detach(), atol=1e-4)


@pytest.mark.exhaustive
def test_a_language_model_gives_the_next_token_of_a_text(tmp_path):
    import transformers

    (texts := tmp_path / "texts").mkdir()
    for user in ("ann", "bo"):
        (texts / f"{user}.txt").write_text(f"{user} says that it is so. " * 40)
    name = tiny.language_model(tmp_path / "gpt")
    settings = [f"dataset={{name: texts, path: {texts}, window: 12}}", "methods=[lora]", *QUICK]
    settings += [f"model={{name: '{name}', adapter: lora}}", "save_personal_models=[seen]"]
    run = scenarios.run(tmp_path / "run", settings)
    export = opened(fedpersonal.export(run, "bo", out=tmp_path / "export"))
    model = fedpersonal.load_model(run, "bo")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "gpt")
    prompts = ["b", "bo says", "bo says that it is so, or so bo says"]
    for prompt, answer in zip(prompts, export.predict(prompts), strict=True):
        wanted = model(torch.tensor([tokenizer(prompt).input_ids[-12:]]))[0, -1].softmax(0)
        np.testing.assert_allclose([*answer["probabilities"].values()], wanted.detach(), atol=1e-5)
        assert answer["prediction"] == tokenizer.convert_ids_to_tokens(int(wanted.argmax()))
