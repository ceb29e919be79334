"""The server side: one Flower Strategy for each method."""

from fedpersonal.strategies.advpl import AdvPL
from fedpersonal.strategies.afml import AFML
from fedpersonal.strategies.fedavg_ft import FedAvgFT
from fedpersonal.strategies.fedmaml import FedMAML
from fedpersonal.strategies.fedper_meta import FedPerMeta

__all__ = ["AFML", "AdvPL", "FedAvgFT", "FedMAML", "FedPerMeta"]
