"""`fit` and `predict` for a pretrained language model with an adapter for each user.

Such a fit is an ordinary run on the data set `texts`. It has no blend, since each user's validation
rows have chosen already between its own adapter and the shared one.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fedpersonal import records
from fedpersonal.config.experiment import Experiment
from fedpersonal.config.files import overridden, parse_experiment, read_experiment
from fedpersonal.config.own import TextsSettings
from fedpersonal.core.inputs import predict
from fedpersonal.datasets.embedded import as_model_reads
from fedpersonal.datasets.loader import load_dataset
from fedpersonal.datasets.own.reader import Reader
from fedpersonal.datasets.texts import read_texts
from fedpersonal.datasets.users import FederatedDataset
from fedpersonal.errors import BadInputError
from fedpersonal.experiments.launch import launch
from fedpersonal.experiments.saved_models import REMEDY, ModelFolder, network_of
from fedpersonal.experiments.swap import link_files
from fedpersonal.fitting.adapters import PERSONAL, adapted_model, with_adapters
from fedpersonal.fitting.predictions import LIKELIEST
from fedpersonal.fitting.recipes import LOCAL, SHARED, as_planned, privacy_of, private_rounds
from fedpersonal.models.adapters import Adapted
from fedpersonal.pretrained.encoders import kind_of
from fedpersonal.pretrained.hub import locate
from fedpersonal.pretrained.language_models import load_tokenizer
from fedpersonal.schema import Role
from fedpersonal.storage import model_file

STOCK, BATCH_SIZE = "stock", 4
NO_ADAPTER = "unknown user: the shared adapter answered"
NO_MORE_ROWS = (
    "a language model's fit takes no more texts; put them beside the others, and run "
    "`fedpersonal fit` with a new folder as --out"
)


def wants_language_model(columns: dict[str, Any], overrides: Sequence[str]) -> bool:
    """An adapter in a model of text, and no label to predict."""
    labelled = columns.get("label") or any(re.match(r"\s*dataset\.label\b", o) for o in overrides)
    model = None if labelled else adapted_model(overrides)
    return bool(model and kind_of(locate(model.name, model.revision)) == "text")


def is_of_texts(folder: Path) -> bool:
    files = folder / records.MANIFEST, folder / records.CONFIG
    return all(map(Path.is_file, files)) and read_experiment(files[1]).dataset.name == "texts"


def plan_texts(
    data: object, columns: dict[str, Any], overrides: Sequence[str]
) -> tuple[Experiment, FederatedDataset]:
    if not isinstance(data, Path) or any(columns.values()):
        raise BadInputError(
            "model.adapter: name the table's --label, or for a language model give only a folder "
            "with a text file for each user"
        )
    given = {"dataset": {"name": "texts", "path": str(data)}}
    of_the_data = [each for each in overrides if each.strip().startswith(("dataset", "model"))]
    first = parse_experiment(overridden({**given, "methods": "lora-local"}, of_the_data))
    job = first.trials[0].job
    dataset = as_model_reads(load_dataset(job.dataset, job.seed), job)
    privacy = privacy_of(overrides)
    users = as_planned([user for user in dataset.users if user.role is Role.TRAINING], privacy)
    keys = with_adapters(users, BATCH_SIZE) | private_rounds(users, privacy)
    keys["methods"].insert(0, {"name": "lora-local", "label": STOCK, "epochs": 0})
    populations = ["seen"] + ["unseen"] * any(user.role is Role.UNSEEN for user in dataset.users)
    keys["evaluation"] |= {"epochs": [0], "populations": populations}
    keys["evaluation"] |= {"metrics": ["perplexity", "accuracy"]}
    keys = overridden({**given, **keys, "save_personal_models": populations}, overrides)
    keys["privacy"] = privacy.model_dump(exclude_unset=True)
    experiment = parse_experiment(keys)
    labels = [method.label for method in experiment.methods]
    if experiment.sweep or not {SHARED, PERSONAL} <= set(labels):
        raise BadInputError(
            f"a language model's fit keeps the models of `{SHARED}` and `{PERSONAL}`; to sweep, "
            "or for other methods, use `fedpersonal run` on the data set `texts`"
        )
    against = [label for label in (SHARED, LOCAL) if label in labels]
    keys["evaluation"].setdefault("against", against)
    return parse_experiment(keys), dataset


def summary_of_texts(dataset: FederatedDataset) -> list[str]:
    assert dataset.schema.base
    (window,), rows = dataset.schema.input_shape, sorted(u.train_rows for u in dataset.users)
    return [
        f"Texts of {len(rows):,} user(s), in the tokens of {dataset.schema.base.name}",
        f"Each has from {rows[0] * window:,} to {rows[-1] * window:,} tokens to train on",
    ]


def fit_texts(
    data: object, columns: dict[str, Any], out: Path | None, overrides: Sequence[str]
) -> Path:
    experiment, dataset = plan_texts(data, columns, overrides)
    print(*summary_of_texts(dataset), sep="\n", flush=True)
    models = (folder := launch(experiment, out)) / records.MODELS
    # Of the first seed. `selected` is where `load_model` looks unless it is given a method.
    sources = {trial.method.label: models / trial.name for trial in reversed(experiment.trials)}
    own = [str(f.relative_to(sources[PERSONAL])) for f in sources[PERSONAL].glob("*/*.safetensors")]
    link_files(own, sources[PERSONAL], models / records.SELECTED)
    link_files([model_file(None)], sources[SHARED], models / records.SELECTED)
    return folder


def predict_texts(folder: Path, data: object, overrides: Sequence[str]) -> dict[str, list[Any]]:
    """For each token of each user's text, the likeliest next ones."""
    if not (folder / records.MODELS / records.SELECTED / model_file(None)).exists():
        raise BadInputError(
            f"{folder} is not a finished fit; run `fedpersonal fit` with it as --out"
        )
    if not isinstance(data, Path) or any(
        not re.match(r"\s*dataset\.encoding\s*=", o) for o in overrides
    ):
        raise BadInputError(
            "a language model reads a folder with a text file for each user, and only "
            "dataset.encoding can be set"
        )
    keys = read_experiment(folder / records.CONFIG).dataset.model_dump()
    settings = TextsSettings.parse(overridden({"dataset": keys}, overrides)["dataset"], "dataset")
    models, columns = ModelFolder(folder), defaultdict[str, list[Any]](list)
    for user, text in read_texts(data, Reader(settings.encoding))[0].items():
        file = models.find(user)
        model = network_of(file or models.file_of(None), REMEDY)
        assert isinstance(model, Adapted) and model.schema.base
        tokenizer = load_tokenizer(locate(*model.schema.base[:2]))
        tokens = torch.tensor(tokenizer(text, verbose=False)["input_ids"])
        columns["user"] += [user] * len(tokens)
        columns["after"] += [tokenizer.decode([token]) for token in tokens.tolist()]
        for logits in _next_tokens(model, tokens, settings.window):
            chances, likeliest = logits.softmax(1).topk(LIKELIEST)
            for place in range(LIKELIEST):
                suffix, numbers = f" {place + 1}" * bool(place), likeliest[:, place].tolist()
                columns[f"prediction{suffix}"] += [tokenizer.decode([each]) for each in numbers]
                columns[f"probability{suffix}"] += (
                    chances[:, place].double().round(decimals=6).tolist()
                )
        columns["note"] += ["" if file else NO_ADAPTER] * len(tokens)
    if not (notes := columns.pop("note")):
        raise BadInputError(f"{data} is empty")
    return {**columns, "note": notes}


def _next_tokens(model: nn.Module, tokens: Tensor, window: int) -> Iterator[Tensor]:
    """The logits after each token, for which the model reads at least half a window."""
    step = max(window // 2, 1)
    for start in range(0, len(tokens), step):
        end = min(start + step, len(tokens))
        yield predict(model, tokens[None, max(end - window, 0) : end])[0, start - end :]
