"""What `fit` tries when the settings ask for an adapter."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from fedpersonal.config.files import overridden
from fedpersonal.config.models import EncoderSettings, ModelSettings
from fedpersonal.errors import BadInputError
from fedpersonal.schema import UserInfo

# The rounds pass about so many times over all train rows.
PASSES, MIN_ROUNDS, MAX_ROUNDS = 3, 4, 100
USERS_PER_ROUND, LOCAL_STEPS, VALIDATIONS = 10, 10, 4
# Most image models are made for the first, and own data is read at no more than the second.
IMAGE_SIZE, MAX_IMAGE_SIZE = 224, 256
PERSONAL = "lora"


def adapted_model(overrides: Sequence[str]) -> ModelSettings | None:
    """The model that the settings name, if it has an adapter."""
    keys = overridden({}, [each for each in overrides if each.strip().startswith("model")])
    model = keys.get("model")
    if not (isinstance(model, dict) and model.get("adapter")):
        return None
    return ModelSettings.parse({"name": "auto"} | model, "model")


def keys_for_model(model: ModelSettings, encoder: Any) -> dict[str, Any]:
    """What a pretrained model sets in the data set, in place of an `encoder` that agrees."""
    if encoder and model.encoder:
        named = {"name": "auto"} | encoder if isinstance(encoder, dict) else encoder
        for key, given in EncoderSettings.parse(named, "dataset.encoder"):
            if given not in (None, "auto", getattr(model.encoder, key)):
                raise BadInputError(
                    f"the encoder's {key} is {given}, but a pretrained `model` takes the encoder's "
                    f"place; set model.{key} instead, or remove model.name"
                )
    return {key: own.model_dump() for key, own in model.for_own_data.items()}


def inputs_for_adapter(overrides: Sequence[str], kind: str) -> dict[str, Any]:
    """Keys of the data set, without which the model would see too little of a row."""
    if not (model := adapted_model(overrides)) or kind != "images":
        return {}
    return {"image_size": min(model.image_size or IMAGE_SIZE, MAX_IMAGE_SIZE)}


def with_adapters(users: Sequence[UserInfo], batch_size: int) -> dict[str, Any]:
    """The methods and their rounds, as keys of an experiment."""
    rows, cohort = [user.train_rows for user in users], min(USERS_PER_ROUND, len(users))
    in_a_round = cohort * sum(min(own, LOCAL_STEPS * batch_size) for own in rows) / len(rows)
    rounds = min(max(math.ceil(PASSES * sum(rows) / in_a_round), MIN_ROUNDS), MAX_ROUNDS)
    batch = {"batch_size": batch_size}
    return {
        "methods": [
            {"name": "ffa-lora", "label": "shared", "epochs": 0, "local_steps": LOCAL_STEPS}
            | batch,
            {"name": "lora-local", "label": "local"} | batch,
            {"name": "lora", "label": PERSONAL, "after": "shared"} | batch,
        ],
        "rounds": rounds,
        "users_per_round": cohort,
        "evaluation": {"every": math.ceil(rounds / VALIDATIONS)},
        "runtime": {"engine": "inline", "threads": torch.get_num_threads()},
    }
