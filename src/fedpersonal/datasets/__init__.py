"""Users' data: loaders and partitioners."""

import pkgutil

from fedpersonal.config.datasets import DatasetSettings
from fedpersonal.datasets.users import Population


def load_population(settings: DatasetSettings, seed: int) -> Population:
    """Each data set is the module of its name, imported only when it is asked for."""
    load = pkgutil.resolve_name(f"{__name__}.{settings.name}:load")
    population: Population = load(settings, seed)
    return population
