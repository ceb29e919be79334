"""Users' data: the built-in sets, and what a data set of your own is made of."""

from fedpersonal.core.examples import Examples, TrainRows
from fedpersonal.datasets.in_memory import InMemoryDataset, UserData
from fedpersonal.datasets.users import FederatedDataset, User
from fedpersonal.schema import Role, Schema, Task, UserInfo

__all__ = [
    "Examples",
    "FederatedDataset",
    "InMemoryDataset",
    "Role",
    "Schema",
    "Task",
    "TrainRows",
    "User",
    "UserData",
    "UserInfo",
]
