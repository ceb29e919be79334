"""The methods, and what a method of your own is made of. See docs/adding-a-method.md."""

from fedpersonal.core.sgd import SGD
from fedpersonal.methods.base import Client, ClientUpdate, Method, Server
from fedpersonal.methods.exchange import Call, ExchangeMethod, Federation, Skip, task
from fedpersonal.methods.fedavg import FedAvgFT

__all__ = [
    "SGD",
    "Call",
    "Client",
    "ClientUpdate",
    "ExchangeMethod",
    "FedAvgFT",
    "Federation",
    "Method",
    "Server",
    "Skip",
    "task",
]
