import multiprocessing
import os
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from flwr.app import ArrayRecord, ConfigRecord, Message, RecordDict
from flwr.serverapp.strategy import FedAvg
from runtime.plain_app import app

from fedpersonal.errors import RunFailedError
from fedpersonal.runtime.inline import InlineGrid
from fedpersonal.runtime.layout import Layout
from fedpersonal.runtime.local_ray import local_ray
from fedpersonal.runtime.polling_grid import PollingGrid
from fedpersonal.runtime.processes import ProcessGrid

LAYOUT = Layout("ray", workers=2, threads=1, nodes=3, device="cpu", gpus_per_worker=0)


@pytest.fixture(scope="module")
def ray_grid():
    path = os.pathsep.join([str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH", "")])
    with local_ray(LAYOUT, 0, {"PYTHONPATH": path}):
        from fedpersonal.runtime.ray_grid import RayGrid

        yield RayGrid("runtime.plain_app:app", LAYOUT)


@pytest.fixture
def process_grid():
    before = set(multiprocessing.active_children())
    with closing(ProcessGrid(app, LAYOUT)) as grid:
        yield grid
    assert set(multiprocessing.active_children()) <= before


@pytest.fixture
def inline_grid():
    return InlineGrid(app, 3)


WITH_WORKERS = ["process", pytest.param("ray", marks=pytest.mark.slow)]


@pytest.fixture(params=["inline", *WITH_WORKERS])
def grid(request):
    return request.getfixturevalue(f"{request.param}_grid")


@pytest.fixture(params=WITH_WORKERS)
def workers(request):
    return request.getfixturevalue(f"{request.param}_grid")


def order(node, orders=None):
    return Message(RecordDict({"orders": ConfigRecord(orders or {})}), node, "query")


def seen(grid, message):
    (reply,) = grid.send_and_receive([message])
    return reply.content["seen"]["messages"]


def test_flowers_own_fedavg_runs_on_it(grid):
    result = FedAvg(fraction_evaluate=0).start(grid, ArrayRecord([np.zeros(2)]), num_rounds=2)
    assert result.arrays.to_numpy_ndarrays()[0].tolist() == pytest.approx([2, 2])


def test_each_node_keeps_its_own_state_and_replies_name_their_message(grid):
    first, _, third = grid.get_node_ids()  # these two share a worker
    messages = [order(first), order(first), order(third), order(first)]
    replies = grid.send_and_receive(iter(messages))
    assert [reply.content["seen"]["messages"] for reply in replies] == [1, 2, 1, 3]
    for message, reply in zip(messages, replies, strict=True):
        assert reply.metadata.reply_to_message_id == message.metadata.message_id != ""
        assert reply.metadata.src_node_id == message.metadata.dst_node_id


def test_a_raising_client_gives_an_error_reply(grid):
    (reply,) = grid.send_and_receive([order(grid.get_node_ids()[0], {"raise": True})])
    assert (reply.error.code, reply.error.reason) == (2, "KeyError: 'as ordered'")


def test_a_hung_worker_is_left_out_and_holds_up_no_later_round(workers):
    before = seen(workers, order(3))
    assert workers.send_and_receive([order(3, {"sleep": 9999})], timeout=0.1) == []
    assert seen(workers, order(3)) == before + 1


def test_a_dead_worker_is_replaced_and_its_work_redone(workers, tmp_path):
    before = seen(workers, order(3))
    assert seen(workers, order(3, {"die once": str(tmp_path / "died")})) == before + 1
    assert (tmp_path / "died").exists()


@pytest.mark.exhaustive
def test_a_message_that_kills_every_worker_costs_its_neighbours_nothing(workers, monkeypatch):
    monkeypatch.setattr("fedpersonal.runtime.workers.MAX_DEATHS", 2)
    replies = workers.send_and_receive([order(2, {"die": True}), order(4)])
    assert {r.metadata.src_node_id: r.has_error() for r in replies} == {2: True, 4: False}


def test_prompt_polling_gets_every_reply_and_gives_up_in_time(monkeypatch):
    grid = InlineGrid(app, 3)
    pull, looks = grid.pull_messages, iter([0, 1, 0, 5])
    monkeypatch.setattr(grid, "pull_messages", lambda ids: pull(ids[: next(looks, 0)]))
    prompt = PollingGrid(grid)
    replies = prompt.send_and_receive(order(node) for node in prompt.get_node_ids())
    assert sorted(reply.metadata.src_node_id for reply in replies) == grid.get_node_ids()
    assert prompt.send_and_receive([order(2)], timeout=0.05) == []


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_worker_that_cannot_start_is_named(ray_grid):
    from fedpersonal.runtime.ray_grid import RayGrid

    needs_no_cpu = replace(LAYOUT, workers=1, threads=0)
    with pytest.raises(RunFailedError, match=r"a worker failed to start .*no_such_module"):
        RayGrid("no_such_module:app", needs_no_cpu).await_workers(60)
    with pytest.raises(RunFailedError, match="no room for 2 workers"):
        RayGrid("runtime.plain_app:app", LAYOUT).await_workers(0.5)
