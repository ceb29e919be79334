import pytest
from flwr.app import ConfigRecord
from helpers import SCHEMAS, Federation

from fedpersonal.errors import BadInputError, RunFailedError
from fedpersonal.protocol import Registration
from fedpersonal.schema import NetworkInfo, Role, UserInfo
from fedpersonal.strategies.directory import UserDirectory
from fedpersonal.strategies.registration import Nodes
from fedpersonal.strategies.schedule import Schedule

COMMON = {
    "data_schema": SCHEMAS["mlp"],
    "data_hash": "",
    "network": NetworkInfo((), (), (), {}, (), None),
    "frozen_hashes": {},
}


def test_the_server_waits_for_nodes_that_join_late():
    grid = Federation(nodes=3).grid
    arrivals = iter([[], [3], [3], [4, 2, 3]])
    grid.get_node_ids = lambda: next(arrivals)
    directory = Nodes(grid, ConfigRecord(), Schedule()).directory
    assert directory.nodes == [2, 3, 4]
    assert directory.users[Role.TRAINING] == ["t0", "t1", "t2", "t3"]


def test_the_server_does_not_wait_for_ever():
    grid = Federation(nodes=3).grid
    grid.get_node_ids = lambda: [2, 3]
    with pytest.raises(RunFailedError, match="only 2 of 3 nodes answered"):
        Nodes(grid, ConfigRecord(), Schedule(wait=0.3))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"partition": 0}, "each `partition-id` once"),
        ({"data_hash": "other"}, "different copies"),
        ({"users": [UserInfo("a", Role.UNSEEN, 1)]}, "two users are called 'a'"),
    ],
)
def test_nodes_that_contradict_each_other_are_refused(change, message):
    first = Registration(
        partition=0,
        partitions=2,
        users=[UserInfo("a", Role.TRAINING, 1)],
        **COMMON,
    )
    second = first.model_copy(update={"partition": 1, "users": []} | change)
    with pytest.raises(BadInputError, match=message):
        UserDirectory({7: first, 8: second})


def directory_of(sizes, nodes, serves_anyone=True):
    users = [UserInfo(str(at), Role.TRAINING, size) for at, size in enumerate(sizes)]
    same = COMMON | {"partitions": nodes, "serves_anyone": serves_anyone}
    return UserDirectory(
        {at: Registration(partition=at, users=users[at::nodes], **same) for at in range(nodes)}
    )


def shares(directory, cohort, **options):
    positions = directory.by_node(cohort, **options)
    return {node: [cohort[at] for at in own] for node, own in positions.items()}


def test_simulated_nodes_share_the_work_by_rows():
    sizes, cohort = [5, 0, 9, 0, 3, 0, 1, 0], ["0", "2", "4", "6"]
    assert shares(directory_of(sizes, 2), cohort) == {0: ["2"], 1: ["0", "4", "6"]}
    assert shares(directory_of(sizes, 2, serves_anyone=False), cohort) == {0: cohort}
    assert shares(directory_of(sizes, 2), cohort, at_home=True) == {0: cohort}


def test_a_user_with_a_node_of_its_own_stays_there():
    assert shares(directory_of([1, 9, 0, 4], 4), ["1", "2", "3"]) == {1: ["1"], 2: ["2"], 3: ["3"]}


def test_the_nodes_take_turns_whatever_their_users_are_called():
    hosted = {7: "abcd", 8: "wx", 9: "mno"}
    directory = UserDirectory(
        {
            node: Registration(
                partition=node - 7,
                partitions=3,
                users=[UserInfo(name, Role.TRAINING, 1) for name in names],
                **COMMON,
            )
            for node, names in hosted.items()
        }
    )
    assert "".join(directory.interleaved("abcdmnowx")) == "awmbxncod"
    # What is left after a resume goes on in the same order.
    assert "".join(directory.interleaved("cdnox")) == "xncod"
