"""A pretrained causal language model, and its tokenizer."""

from functools import lru_cache
from typing import Any

import torch

from fedpersonal.errors import BadInputError
from fedpersonal.pretrained.hub import Snapshot, load_pretrained, locate


def load_language_model(name: str, revision: str | None = None) -> Any:
    """A process keeps one copy, which all callers share and none may change."""
    return _loaded(locate(name, revision))


@lru_cache(maxsize=1)
def _loaded(snapshot: Snapshot) -> Any:
    with torch.random.fork_rng(devices=[]):
        model, found = load_pretrained(snapshot, "AutoModelForCausalLM", output_loading_info=True)
    model.requires_grad_(False).eval()
    # A masked model such as BERT loads too, and would read the very tokens that it is scored on.
    first, second = model(input_ids=torch.tensor([[1, 2], [1, 3]])).logits[:, 0]
    if found["missing_keys"] or not first.allclose(second, atol=1e-4):
        raise BadInputError(
            f"{snapshot.name} is no causal language model, so it cannot predict next tokens; "
            "try hf:distilbert/distilgpt2"
        )
    return model


@lru_cache(maxsize=1)
def load_tokenizer(snapshot: Snapshot) -> Any:
    tokenizer = load_pretrained(snapshot, "AutoTokenizer")
    if len(tokenizer) <= len(set(tokenizer.all_special_tokens)):
        raise BadInputError(f"{snapshot.name} has no tokenizer; save one in its folder")
    return tokenizer
