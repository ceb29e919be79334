"""The server side: one Flower Strategy that drives any method, and five of them by name."""

from fedpersonal.strategies.named import AFML, AdvPL, FedAvgFT, FedMAML, FedPerMeta
from fedpersonal.strategies.strategy import PersonalizedStrategy

__all__ = ["AFML", "AdvPL", "FedAvgFT", "FedMAML", "FedPerMeta", "PersonalizedStrategy"]
