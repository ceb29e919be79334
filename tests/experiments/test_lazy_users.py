"""Runs among more users than any list could hold."""

import pytest
from experiments.running import assert_same_run, stopped_in_round
from helpers import assert_same, history, run, saved_tensors, user_rows

from fedpersonal.errors import BadInputError
from fedpersonal.runtime.grid import NodeHost
from fedpersonal.schema import NumberedUsers

pytestmark = pytest.mark.usefixtures("made_up_flops")

LAZY = "dataset.lazy=true", "methods=[fedper]", "runtime.nodes=2"


def test_ids_sort_as_their_numbers_and_nothing_else_is_taken_for_one():
    users = NumberedUsers(120, 5)
    assert list(users) == sorted(users) == users[:] and users[-1] == "training-119"
    assert list(map(users.number, users)) == list(range(120))
    for other in (
        "training-120",
        "training-12",
        "training--12",
        "012",
        "unseen-012",
        "training-²²²",
    ):
        assert other not in users


def test_a_trillion_users_train_resume_and_keep_no_state_in_memory(tmp_path, monkeypatch):
    answer, kept, files = NodeHost.answer, set(), set()

    def watched(host, message):
        reply = answer(host, message)
        kept.update(host.context(message.metadata.dst_node_id).state)
        files.update(tmp_path.glob("*/checkpoints/nodes/**/*training*"))
        return reply

    monkeypatch.setattr(NodeHost, "answer", watched)
    settings = *LAZY, f"dataset.training_users={10**12}", "evaluation.populations=[unseen]"
    unbroken = run(tmp_path / "unbroken", *settings)
    assert [line["users"] for line in history(unbroken)] == [4] * 4
    assert (kept, len(files)) == (set(), 16) and not (unbroken / "checkpoints/nodes").exists()
    with stopped_in_round(4):
        run(tmp_path / "stopped", *settings)
    assert_same_run(run(tmp_path / "stopped", *settings), unbroken)


def test_state_on_disk_gives_what_state_in_memory_does(tmp_path, monkeypatch):
    settings = *LAZY, "dataset.validation_users=0", "dataset.validation_share=0.2"
    with stopped_in_round(4):
        run(tmp_path / "disk", *settings)
    on_disk = run(tmp_path / "disk", *settings)
    assert len({row["user"] for row in user_rows(on_disk)}) == 12 + 5
    assert history(on_disk)[-1]["validation"] is not None
    monkeypatch.setattr("fedpersonal.experiments.launch.SCRATCH", "unread")
    in_memory = run(tmp_path / "memory", *settings)
    assert_same_run(on_disk, in_memory, parts=["models"])
    # A state on disk also has the version from before its last round.
    disk, memory = (saved_tensors(folder, "checkpoints") for folder in (on_disk, in_memory))
    assert all(".sqlite/" in name for name in disk.keys() - memory.keys())
    assert_same({name: disk[name] for name in memory}, memory)


def test_a_round_that_a_dead_worker_has_half_written_is_redone_from_the_same_state(
    tmp_path, monkeypatch
):
    settings = *LAZY, "dataset.training_users=5", "evaluation.every=4"
    unbroken, answer = run(tmp_path / "unbroken", *settings), NodeHost.answer

    def twice(host, message):
        if message.metadata.message_type.startswith("train"):
            answer(host, message)
        return answer(host, message)

    monkeypatch.setattr(NodeHost, "answer", twice)
    assert_same_run(run(tmp_path / "redone", *settings), unbroken)


def test_the_disk_holds_the_state_of_one_trial_at_a_time(tmp_path, monkeypatch):
    answer, held = NodeHost.answer, []

    def watched(host, message):
        reply = answer(host, message)
        held.append({path.parent for path in tmp_path.glob("checkpoints/nodes/0/**/*training*")})
        return reply

    monkeypatch.setattr(NodeHost, "answer", watched)
    run(tmp_path, *LAZY, "methods=[fedper, ditto]")
    assert (max(map(len, held)), len(set().union(*held))) == (1, 2)


def test_a_run_that_will_score_a_great_many_users_says_so(tmp_path, capsys):
    for name, populations in ("unseen", "[unseen]"), ("both", "[seen, unseen]"):
        many = "dataset.training_users=1000000", f"evaluation.populations={populations}"
        with stopped_in_round(1):
            run(tmp_path / name, *LAZY, *many)
        assert ("all these users will be scored" in capsys.readouterr().out) == (name == "both")


def test_lazy_users_need_every_node(tmp_path):
    with pytest.raises(BadInputError, match="needs every node"):
        run(tmp_path, *LAZY, "runtime.min_nodes=1")
