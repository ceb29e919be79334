"""Ditto's server is FedAvg's. The personal models never come to it."""

from fedpersonal.config.rivals import DittoSettings
from fedpersonal.strategies.averaging import AveragingStrategy


class Ditto(AveragingStrategy[DittoSettings]):
    settings_type = DittoSettings
