import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from pretrained import tiny
from safetensors.torch import load_file, save_file
from torch.nn.functional import normalize

from fedpersonal.config.models import ModelSettings
from fedpersonal.errors import BadInputError
from fedpersonal.pretrained.encoders import LENGTH, load_encoder
from fedpersonal.pretrained.hub import locate
from fedpersonal.registry import importing_only


def copy_of(name, tmp_path):
    return shutil.copytree(name.removeprefix("hf:"), tmp_path / "copy")


def test_an_image_is_embedded_with_the_models_own_preprocessing(images):
    pixels = np.random.default_rng(0).integers(0, 256, (20, 30, 3), np.uint8)
    middle = torch.tensor(pixels[2:18, 7:23] / 255).float()
    standard = (middle - torch.tensor([0.4, 0.5, 0.6])) / torch.tensor([0.2, 0.25, 0.3])
    stock = transformers.ViTForImageClassification.from_pretrained(images.removeprefix("hf:"))
    # The class token, since the file has no weights for a pooler.
    token = stock.vit(standard.permute(2, 0, 1)[None]).last_hidden_state[:, 0]
    found = load_encoder(images).embed([Image.fromarray(pixels)])
    torch.testing.assert_close(found, LENGTH * normalize(token), atol=1e-4, rtol=0)


def test_image_size_keeps_the_share_that_is_cropped(images, texts):
    encoder, odd = load_encoder(images, image_size=8), [Image.new("RGB", (50, 3))]
    assert encoder.processor.size["shortest_edge"] == 10
    assert encoder.preprocess(odd)["pixel_values"].shape == (1, 3, 8, 8)
    assert encoder.embed(odd).shape == (1, 16)
    with pytest.raises(BadInputError, match="reads text, so `image_size` has no effect"):
        load_encoder(texts, image_size=8)


@pytest.mark.parametrize("pooling", ["mean_tokens", "cls_token", "lasttoken"])
def test_a_text_is_pooled_as_its_model_says_whatever_is_beside_it(texts, tmp_path, pooling):
    folder = copy_of(texts, tmp_path)
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text(json.dumps({f"pooling_mode_{pooling}": True}))
    encoder = load_encoder(f"hf:{folder}")
    states = encoder.model(**encoder.processor("ab c", return_tensors="pt")).last_hidden_state[0]
    wanted = {"mean_tokens": states.mean(0), "cls_token": states[0], "lasttoken": states[-1]}
    found = encoder.embed(["ab c", "", "far too long " * 100])
    torch.testing.assert_close(found[0], LENGTH * normalize(wanted[pooling], dim=0))
    assert found.isfinite().all()


def test_a_language_model_serves_as_an_encoder(tmp_path):
    encoder = load_encoder(tiny.language_model(tmp_path))
    torch.testing.assert_close(encoder.embed(["ab", "a longer one"])[:1], encoder.embed(["ab"]))


def test_pickled_weights_are_never_read(texts, tmp_path):
    folder = copy_of(texts, tmp_path)
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    with pytest.raises(BadInputError, match=r"has no model\.safetensors"):
        load_encoder(f"hf:{folder}")


def test_a_models_own_code_is_never_run(texts, tmp_path):
    folder, mark = copy_of(texts, tmp_path), tmp_path / "ran"
    (folder / "own.py").write_text(f"open({str(mark)!r}, 'w').close()")
    classes = {"AutoConfig": "own.Config", "AutoModel": "own.Model"}
    (folder / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": classes}))
    with pytest.raises(BadInputError, match="needs code of its own, which is never run"):
        load_encoder(f"hf:{folder}")
    assert not mark.exists()


def test_weights_that_would_be_random_are_refused(texts, tmp_path):
    file = copy_of(texts, tmp_path) / "model.safetensors"
    save_file({n: t.clone() for n, t in load_file(file).items() if "word_emb" not in n}, file)
    with pytest.raises(BadInputError, match=r"lacks the weights `embeddings\.word_embeddings"):
        load_encoder(f"hf:{file.parent}")


@pytest.mark.parametrize("kind", ["texts", "images"])
def test_a_folder_without_its_preprocessing_is_refused(kind, tmp_path, request):
    folder = copy_of(request.getfixturevalue(kind), tmp_path)
    for file in [*folder.glob("tokenizer*"), *folder.glob("preprocessor*")]:
        file.unlink()
    with pytest.raises(BadInputError, match="has neither an image processor nor a tokenizer"):
        locate(f"hf:{folder}")


def test_a_folders_revision_follows_its_files(texts, tmp_path):
    folder, revision = copy_of(texts, tmp_path), locate(texts).revision
    assert locate(f"hf:{folder}", revision).revision == revision
    (folder / "sentence_bert_config.json").write_text('{"max_seq_length": 8}')
    with pytest.raises(BadInputError, match="its files have changed"):
        locate(f"hf:{folder}", revision)
    assert load_encoder(f"hf:{folder}").max_tokens == 8


def test_without_the_extra_the_message_gives_the_command(texts, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(BadInputError, match=r"pip install 'fedpersonal\[pretrained\]'"):
        load_encoder(f"hf:{copy_of(texts, tmp_path)}")


def test_a_real_node_loads_only_what_it_allows_even_once_it_is_loaded(texts):
    with importing_only([texts]):
        load_encoder(texts)
    with importing_only([]), pytest.raises(BadInputError, match=f"with imports={texts}"):
        load_encoder(texts)


def test_settings(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert ModelSettings(name="hf:./mine").name == f"hf:{Path.cwd() / 'mine'}"
    for keys, message in [
        ({"name": "hf:"}, "name a model or a folder"),
        ({"name": "hf:a/b", "latent": 8}, "`latent` has no effect on a pretrained model"),
        ({"name": "facebook/dinov2-small"}, "has a prefix: `hf:facebook/dinov2-small`"),
        ({"name": "auto", "adapter": "lora"}, "name one as `name: hf:...`, and give no --encoder"),
        ({"name": "vgg", "image_size": 64}, "`image_size` has no effect without `name: hf:"),
    ]:
        with pytest.raises(BadInputError, match=message):
            ModelSettings.parse(keys)
