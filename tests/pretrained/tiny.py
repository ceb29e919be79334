"""Tiny models with random weights, saved as the Hub has them. Each function returns `hf:FOLDER`."""

import json
import string

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

LETTERS = string.ascii_letters + string.digits + string.punctuation
SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


def _saved(folder, kind, config):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        kind(config).save_pretrained(folder)
    return f"hf:{folder}"


def image_model(folder):
    """A ViT classifier for 16 pixels, whose preprocessing crops them from 20."""
    config = transformers.ViTConfig(**SIZES, intermediate_size=32, image_size=16, patch_size=4)
    config.initializer_range = 0.2
    name = _saved(folder, transformers.ViTForImageClassification, config)
    preprocessing = {
        "image_processor_type": "BitImageProcessor",
        "size": {"shortest_edge": 20},
        "crop_size": {"height": 16, "width": 16},
        "image_mean": [0.4, 0.5, 0.6],
        "image_std": [0.2, 0.25, 0.3],
    }
    (folder / "preprocessor_config.json").write_text(json.dumps(preprocessing))
    return name


def save_tokenizer(folder, marks_ends):
    """A token for each letter."""
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", *LETTERS, *(f"##{each}" for each in LETTERS)]
    vocabulary = {token: number for number, token in enumerate(tokens)}
    tokenizer = Tokenizer(models.WordPiece(vocabulary, unk_token="[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    special = {"unk_token": "[UNK]", "eos_token": "[SEP]"}
    if marks_ends:
        tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
        special["pad_token"] = "[PAD]"
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special).save_pretrained(
        folder
    )
    return len(tokens)


def text_model(folder):
    """A BERT for 64 tokens."""
    config = transformers.BertConfig(
        **SIZES,
        vocab_size=save_tokenizer(folder, marks_ends=True),
        intermediate_size=32,
        max_position_embeddings=64,
    )
    return _saved(folder, transformers.BertModel, config)


def language_model(folder):
    """A GPT-2 for 64 tokens, whose tokenizer has no padding token."""
    size = save_tokenizer(folder, marks_ends=False)
    config = transformers.GPT2Config(
        vocab_size=size,
        n_positions=64,
        n_embd=16,
        n_layer=1,
        n_head=2,
        bos_token_id=3,
        eos_token_id=3,
    )
    return _saved(folder, transformers.GPT2LMHeadModel, config)
