"""Users' data: loaders and partitioners."""

import pkgutil

from fedpersonal.config.datasets import DatasetSettings
from fedpersonal.datasets.files import data_folder
from fedpersonal.datasets.users import FederatedDataset


def load_dataset(settings: DatasetSettings, seed: int) -> FederatedDataset:
    """Each data set is the module of its name, imported only when it is asked for."""
    load = pkgutil.resolve_name(f"{__name__}.{settings.name}:load")
    population: FederatedDataset = load(settings, seed)
    return population


def data_files(settings: DatasetSettings) -> list[str]:
    """What a loaded data set reads, named from the data folder."""
    folder, patterns = data_folder(), pkgutil.resolve_name(f"{__name__}.{settings.name}:FILES")
    return [str(path.relative_to(folder)) for each in patterns for path in folder.glob(each)]
