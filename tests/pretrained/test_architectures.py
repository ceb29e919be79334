"""Encoders that are built or saved otherwise than ViT and BERT."""

import json

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from pretrained import tiny
from torch.nn.functional import normalize

from fedpersonal.errors import BadInputError
from fedpersonal.pretrained.encoders import LENGTH, ImageEncoder, load_encoder

SIZES = tiny.SIZES | {"intermediate_size": 32}
VISION = SIZES | {"image_size": 16, "patch_size": 4}
PROCESSOR = {"image_processor_type": "ViTImageProcessor", "size": {"height": 16, "width": 16}}
PHOTO = Image.fromarray(np.random.default_rng(0).integers(0, 256, (20, 30, 3), np.uint8))


def of_images(model, folder):
    model.eval().save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps(PROCESSOR))
    return load_encoder(f"hf:{folder}")


def assert_embeds(encoder, row, pooled):
    torch.testing.assert_close(encoder.embed([row]), LENGTH * normalize(pooled), atol=1e-4, rtol=0)


def test_a_masked_autoencoder_sees_the_whole_image(tmp_path):
    model = transformers.ViTMAEModel(transformers.ViTMAEConfig(**VISION))
    encoder, model.config.mask_ratio = of_images(model, tmp_path), 0.0
    states = model(**encoder.preprocess([PHOTO])).last_hidden_state
    assert states.shape[1] == 1 + 4 * 4
    assert_embeds(encoder, PHOTO, states[:, 0])


def test_a_model_that_embeds_at_random_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(ImageEncoder, "pooled", lambda *_: torch.randn(2, 16))
    with pytest.raises(BadInputError, match="one row gets two embeddings"):
        load_encoder(tiny.image_model(tmp_path))


def test_patches_are_averaged_where_there_is_no_class_token(tmp_path):
    model = transformers.IJepaModel(transformers.IJepaConfig(**VISION))
    encoder = of_images(model, tmp_path)
    assert_embeds(encoder, PHOTO, model(**encoder.preprocess([PHOTO])).last_hidden_state.mean(1))


def test_a_feature_map_is_averaged_over_its_places(tmp_path):
    config = transformers.PoolFormerConfig(num_encoder_blocks=1, depths=[1], hidden_sizes=[12])
    encoder = of_images(model := transformers.PoolFormerModel(config), tmp_path)
    states = model(**encoder.preprocess([PHOTO])).last_hidden_state
    assert encoder.width == 12
    assert_embeds(encoder, PHOTO, states.mean((2, 3)))


def test_clip_is_read_as_its_processor_saves_it(tmp_path, texts):
    config = transformers.CLIPConfig(vision_config=VISION, text_config=SIZES | {"vocab_size": 9})
    (model := transformers.CLIPModel(config).eval()).save_pretrained(tmp_path)
    images = transformers.CLIPImageProcessorPil(size={"shortest_edge": 16}, crop_size=16)
    tokenizer = transformers.AutoTokenizer.from_pretrained(texts.removeprefix("hf:"))
    transformers.CLIPProcessor(images, tokenizer).save_pretrained(tmp_path)
    pooled = model.vision_model(**images(PHOTO, return_tensors="pt")).pooler_output
    assert_embeds(load_encoder(f"hf:{tmp_path}"), PHOTO, pooled)


@pytest.mark.parametrize(
    ("kind", "options", "tokens"),
    [
        ("T5EncoderModel", {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1}, 512),
        ("RobertaModel", SIZES | {"max_position_embeddings": 66}, 64),
        ("XLNetModel", {"d_model": 16, "n_layer": 1, "n_head": 2, "d_inner": 16}, 512),
    ],
)
def test_a_long_text_is_cut_at_the_models_last_position(kind, options, tokens, tmp_path):
    kind, size = getattr(transformers, kind), tiny.save_tokenizer(tmp_path, marks_ends=True)
    (model := kind(kind.config_class(vocab_size=size, **options)).eval()).save_pretrained(tmp_path)
    encoder, text = load_encoder(f"hf:{tmp_path}"), "long " * 200
    inputs = encoder.preprocess([text])
    assert inputs["input_ids"].shape == (1, tokens)
    assert_embeds(encoder, text, model(**inputs).last_hidden_state.mean(1))
