import pytest
from flwr.app import ConfigRecord
from helpers import SCHEMAS, Federation

from fedpersonal.errors import BadInputError, RunFailedError
from fedpersonal.protocol import Greeting
from fedpersonal.schema import Role, UserInfo
from fedpersonal.strategies.roster import Roster


def test_the_server_waits_for_nodes_that_join_late():
    grid = Federation(nodes=3).grid
    arrivals = iter([[], [3], [3], [4, 2, 3]])
    grid.get_node_ids = lambda: next(arrivals)
    roster = Roster.greet(grid, ConfigRecord(), timeout=60)
    assert roster.nodes == [2, 3, 4]
    assert roster.users[Role.TRAINING] == ["t0", "t1", "t2", "t3"]


def test_the_server_does_not_wait_for_ever():
    grid = Federation(nodes=3).grid
    grid.get_node_ids = lambda: [2, 3]
    with pytest.raises(RunFailedError, match="only 2 of 3 nodes answered"):
        Roster.greet(grid, ConfigRecord(), timeout=0.3)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"partition": 0}, "each `partition-id` once"),
        ({"data_hash": "other"}, "different copies"),
        ({"users": [UserInfo("a", Role.UNSEEN)]}, "two users are called 'a'"),
    ],
)
def test_nodes_that_contradict_each_other_are_refused(change, message):
    first = Greeting(
        partition=0,
        partitions=2,
        users=[UserInfo("a", Role.TRAINING)],
        data_schema=SCHEMAS["mlp"],
        data_hash="",
        trainable=[],
        latent_width=None,
    )
    second = first.model_copy(update={"partition": 1, "users": []} | change)
    with pytest.raises(BadInputError, match=message):
        Roster({7: first, 8: second})
