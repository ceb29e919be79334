"""Loading the data set that an experiment names."""

import inspect
import sys
from typing import cast

from fedpersonal.config.datasets import DatasetSettings
from fedpersonal.datasets.files import data_folder
from fedpersonal.datasets.users import FederatedDataset
from fedpersonal.errors import BadInputError, describe
from fedpersonal.registry import DATASETS


def load_dataset(settings: DatasetSettings, seed: int) -> FederatedDataset:
    """Someone's own loader gets its settings as keyword arguments, and `seed` if it takes one."""
    load, name = DATASETS.load(settings.name, "dataset"), settings.name
    if name in DATASETS.built_in:
        return cast(FederatedDataset, load(settings, seed))
    try:
        seeded = {"seed": seed} if "seed" in inspect.signature(load).parameters else {}
        dataset = load(**settings.model_dump(exclude={"name"}), **seeded)
    except BadInputError:
        raise
    except Exception as error:
        raise BadInputError(f"dataset: `{name}` failed ({describe(error)})") from error
    if not isinstance(dataset, FederatedDataset):
        raise BadInputError(
            f"dataset: `{name}` must return a fedpersonal.datasets.FederatedDataset, "
            f"such as an InMemoryDataset, but it gave a {type(dataset).__name__}"
        )
    return dataset


def data_files(settings: DatasetSettings) -> list[str]:
    """What a loaded data set reads, named from the data folder."""
    module = sys.modules[DATASETS.load(settings.name, "dataset").__module__]
    folder, patterns = data_folder(), module.FILES if settings.name in DATASETS.built_in else ()
    return [str(path.relative_to(folder)) for each in patterns for path in folder.glob(each)]
