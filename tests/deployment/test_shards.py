"""Shards, the nodes that read them, and each machine's credentials."""

import os
import stat
import subprocess
from unittest.mock import ANY, patch

import pytest
from cryptography import x509
from cryptography.x509.verification import PolicyBuilder, Store
from experiments.running import MINE, accuracy, beside_fedprox, methods, on_data, outside
from helpers import TINY, assert_same, manifest, plays, run, saved_tensors, snapshot, user_rows

import fedpersonal
from fedpersonal.client_app import app
from fedpersonal.config.files import read_experiment
from fedpersonal.datasets.loader import load_dataset
from fedpersonal.datasets.shards import Shard
from fedpersonal.deployment.credentials import write_node_key
from fedpersonal.deployment.invitations import Sites
from fedpersonal.deployment.machines import equip, rewrite_scripts
from fedpersonal.deployment.programs import node_config, register
from fedpersonal.deployment.shards import SHARD, write_shards
from fedpersonal.errors import BadInputError, RunFailedError
from fedpersonal.experiments.evaluation import Evaluation
from fedpersonal.experiments.folder import RunFolder
from fedpersonal.experiments.runner import run_experiment
from fedpersonal.runtime.inline import InlineGrid
from fedpersonal.storage import load_tensors

TEXT = "dataset={name: shakespeare, training_users: 3, validation_users: 0, unseen_users: 1}"


def tiny(*overrides):
    return read_experiment(None, [*TINY, *overrides])


def on_real_nodes(folders, out, experiment, **config):
    """As on SuperNodes, nothing but the disk lasts from one message to the next."""
    grid = InlineGrid(app, len(folders))
    deliver = grid.deliver

    def afresh(message):
        context = grid._host.context(message.metadata.dst_node_id)
        context.state.clear()
        context.node_config.clear()
        context.node_config.update({"shard": str(folders[context.node_id - 2] / SHARD)} | config)
        if not context.node_config["shard"]:
            del context.node_config["shard"]
        return deliver(message)

    grid.deliver = afresh
    with RunFolder.open(out, experiment) as folder, folder.running({}):
        run_experiment(experiment, folder, grid)
    return out


@pytest.mark.parametrize(
    "overrides",
    [["dataset.validation_share=0.2"], [TEXT, "dataset.window=4", "users_per_round=2"]],
    ids=["images", "text"],
)
def test_shards_hold_every_user_once_and_whole(overrides, tmp_path, data_folder):
    (data_folder / "shakespeare").mkdir(parents=True)
    (data_folder / "shakespeare/pg100.txt").write_text(plays())
    experiment = tiny(*overrides)
    whole = load_dataset(experiment.dataset, 0)
    folders = write_shards(experiment, 3, tmp_path / "federation")
    for partition, folder in enumerate(folders):
        shard = Shard(folder / SHARD)
        assert (shard.users, shard.schema) == (whole.users[partition::3], whole.schema)
        for at in range(len(shard.users)):
            ours, theirs = shard.load(at), whole.load(partition + 3 * at)
            assert ours.train.support_size == theirs.train.support_size
            for part in (lambda u: u.train.all, lambda u: u.held_out, lambda u: u.validation):
                assert (part(ours) is None) == (part(theirs) is None)
                if part(ours) is not None:
                    assert_same(vars(part(ours)), vars(part(theirs)))
        assert '"labels": [' in (folder / "codebook.json").read_text()
    server = tmp_path / "federation/server"
    assert read_experiment(server / "app/experiment.yaml").resolved() == experiment.resolved()
    assert not list(server.rglob("*.safetensors"))


def test_real_nodes_agree_with_the_simulation_and_keep_their_users_models(tmp_path):
    settings = "dataset.zeta=1", methods("afml", "advpl"), "save_personal_models=[unseen]"
    experiment = tiny(*settings)
    folders = write_shards(experiment, 3, tmp_path / "federation")
    out = on_real_nodes(folders, tmp_path / "real", experiment, **{"share-samples": 999})
    simulated = run(tmp_path / "simulated", *settings, "runtime.nodes=3")
    assert user_rows(out) == user_rows(simulated)
    shared = saved_tensors(out)
    assert {name.partition(":")[0] for name in shared} == {"models/000-afml/shared.safetensors"}
    assert_same(shared, {name: saved_tensors(simulated)[name] for name in shared}, 1e-5)
    for trial in manifest(out)["cells"]:
        assert set(trial["unsaved"].values()) == {
            "PermissionError: its node does not allow exporting models"
        }

    logged = {(row["method"], row["user"]): float(row["value"]) for row in user_rows(out)}
    for folder in folders:
        shard = Shard(folder / SHARD)
        for at, someone in enumerate(shard.users):
            rows = shard.load(at).held_out
            for method in ("afml", "advpl"):
                model = fedpersonal.load_model(folder, someone.id, method=method)
                value = accuracy(model, shard.schema, rows)
                assert value == logged.get((method, someone.id), value)
        notes = [load_tensors(path, "")[1] for path in folder.glob("*/*/*.safetensors")]
        assert {note["run"] for note in notes} == {
            f"{manifest(out)['id']}/{trial}" for trial in (0, 1)
        }
        rounds = {note["round"] for note in notes if "network" in note}
        assert rounds == {0, manifest(out)["cells"][0]["chosen_round"]}
        # Two models and what AdvPL keeps between messages; the shared model and FLOPs. No sample.
        assert len(notes) == 3 * len(shard.users) + 2
    with pytest.raises(BadInputError, match="has models of advpl, afml; name a `method`"):
        fedpersonal.load_model(folders[0], "training-000")
    with pytest.raises(BadInputError, match="no model for the user 'training-001'"):
        fedpersonal.load_model(folders[0], "training-001", method="afml")


@pytest.mark.parametrize("data", ["blobs", "blobs_in_parts"])
def test_an_outside_data_set_is_sharded_and_no_node_needs_its_loader(data, tmp_path, monkeypatch):
    network = "InParts" if data == "blobs_in_parts" else "partly_frozen"
    settings = on_data(data, network)
    simulated = run(tmp_path / "simulated", *settings, "runtime.nodes=2")
    folders = write_shards(tiny(*settings), 2, tmp_path / "federation")
    monkeypatch.delattr(f"experiments.outside.{data}")
    out = on_real_nodes(folders, tmp_path / "real", tiny(*settings), imports=outside(network))
    assert user_rows(out) == user_rows(simulated) != []
    assert_same(saved_tensors(out), saved_tensors(simulated), 1e-6)
    shard, logged = Shard(folders[0] / SHARD), {r["user"]: r["value"] for r in user_rows(out)}
    model = fedpersonal.load_model(folders[0], "user 0")
    rows = shard.load(0).held_out
    parts = rows.inputs.float().split([1, 2] if shard.schema.fields else 3, 1)
    assert accuracy(lambda _: model(*parts), shard.schema, rows) == float(logged["user 0"])


@pytest.mark.parametrize(
    ("override", "name"),
    [
        (f"methods=[{MINE}]", "mine:FedProx"),
        (f"evaluation.metrics={outside('ERROR_RATE')}", outside("ERROR_RATE")),
        (f"aggregator={outside('Halving')}", outside("Halving")),
    ],
    ids=["method", "metric", "aggregator"],
)
def test_a_node_runs_outside_code_only_once_its_config_allows_it(override, name, tmp_path):
    with beside_fedprox(tmp_path):
        experiment, out = tiny("methods=[fedavg-ft]", "rounds=1", override), tmp_path / "real"
        folders = write_shards(experiment, 2, tmp_path / "federation")
        with pytest.raises((BadInputError, RunFailedError), match=f"with imports={name}"):
            on_real_nodes(folders, out, experiment, imports="other:Thing")
        assert list(tmp_path.rglob("models/*/*")) == []
        on_real_nodes(folders, out, experiment, imports=f"other:Thing, {name}")
    assert len({row["user"] for row in user_rows(out)}) == 17


def test_a_node_that_allows_it_exports(tmp_path):
    experiment = tiny("methods=[local]", "save_personal_models=[unseen]")
    folders = write_shards(experiment, 2, tmp_path / "federation")
    out = on_real_nodes(folders, tmp_path / "real", experiment, **{"export-models": True})
    assert len(list(out.glob("models/*/unseen/*"))) == 5


@pytest.mark.parametrize(
    ("override", "config", "message"),
    [
        ("rounds=1", {"shard": ""}, "a real node needs `shard`"),
        ("rounds=1", {"shard": "/no/such/file"}, "missing, damaged or not ours"),
        ("dataset.zeta=0.9", {}, "of other data: dataset.zeta is 0.2 there and 0.9 here"),
        ("model={name: 'this:s'}", {}, "imports no code at the server's word"),
        ("model={name: 'this:s'}", {"network": "that:s"}, "with imports=this:s"),
    ],
)
def test_a_real_node_reads_and_imports_only_what_its_config_names(
    override, config, message, tmp_path, capsys
):
    folders = write_shards(tiny(), 2, tmp_path / "federation")
    with pytest.raises(BadInputError, match=message):
        on_real_nodes(folders, tmp_path / "real", tiny(override), **config)
    assert "Zen" not in capsys.readouterr().out  # which importing `this` prints


@pytest.mark.parametrize(
    ("nodes", "overrides", "message"),
    [(99, [], "only 21 users"), (2, ["sweep.dataset.zeta=[0, 1]"], "shards hold one data set")],
)
def test_what_cannot_be_sharded_is_refused(nodes, overrides, message, tmp_path):
    with pytest.raises(BadInputError, match=message):
        write_shards(tiny(*overrides), nodes, tmp_path / "federation")
    assert snapshot(tmp_path) == {}


def test_credentials_are_private_valid_and_never_overwritten(tmp_path):
    write_shards(tiny(), 2, tmp_path)
    for host in ("$(reboot)", "https://fl.example.org", "0.0.0.0"):
        with pytest.raises(BadInputError, match="--host"):
            equip(tmp_path, host, 9092)
    equip(tmp_path, "fl.example.org", 9092)
    private = {p for p, content in snapshot(tmp_path).items() if b"PRIVATE KEY" in content}
    assert {path.name for path in private} == {"server.key", "node.key"} and len(private) == 3
    assert {stat.S_IMODE(path.stat().st_mode) for path in private} == {0o600}
    authority, own = (
        x509.load_pem_x509_certificate((tmp_path / name).read_bytes())
        for name in ("node-1/ca.crt", "server/server.crt")
    )
    policy = PolicyBuilder().store(Store([authority]))
    assert policy.build_server_verifier(x509.DNSName("fl.example.org")).verify(own, [])
    for script in tmp_path.rglob("*.sh"):
        subprocess.run(["sh", "-n", script], check=True)
        assert "insecure" not in script.read_text()
    before = snapshot(tmp_path)
    with pytest.raises(BadInputError, match="has its keys already"):
        equip(tmp_path, "fl.example.org", 9092)
    with pytest.raises(BadInputError, match="is not empty"):
        write_shards(tiny(), 2, tmp_path)
    assert snapshot(tmp_path) == before


def test_users_state_survives_a_resume_on_another_device(tmp_path):
    keys = "methods=[fedper]", "evaluation.every=2", "seeds=[0, 1]"
    folders = write_shards(tiny(*keys), 2, tmp_path / "federation")
    unbroken = on_real_nodes(folders, tmp_path / "unbroken", tiny(*keys))
    with (
        patch.object(Evaluation, "run", side_effect=KeyboardInterrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        on_real_nodes(folders, tmp_path / "run", tiny(*keys))
    resumed = on_real_nodes(folders, tmp_path / "run", tiny(*keys, "runtime.device=cpu"))
    assert user_rows(resumed) == user_rows(unbroken)
    with pytest.raises(BadInputError, match="several such models"):
        fedpersonal.load_model(folders[0], "training-000")


def test_the_scripts_pass_on_their_arguments(tmp_path):
    write_shards(tiny(), 1, tmp_path / "a b")
    (node,) = equip(tmp_path / "a b", "localhost", 9092)
    (tmp_path / "fedpersonal").write_text('#!/bin/sh\nprintf "%s\\n" "$PWD" "$@"')
    (tmp_path / "fedpersonal").chmod(0o755)
    pairs = ["state-dir=/a 'b", "network=m:f", "share-samples=5", "export-models=true"]
    path = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    shown = subprocess.check_output([node / "start.sh", *pairs], env=path, text=True)
    assert shown.splitlines() == [str(node), "machine", "node", "localhost:9092", *pairs]
    own = {"state-dir": "/a 'b", "network": "m:f", "share-samples": 5, "export-models": True}
    assert node_config(pairs) == own
    for pair in ("share_samples=5", "share-samples=all", "simulated=true", "imports"):
        with pytest.raises(BadInputError, match=f"{pair}: give share-samples=NUMBER"):
            node_config([pair])


def test_older_folders_get_new_scripts_and_keep_their_keys(tmp_path):
    write_shards(tiny(), 2, tmp_path)
    nodes, current = equip(tmp_path, "fl.example.org", 9092), snapshot(tmp_path)
    for script in tmp_path.rglob("*.sh"):
        script.write_text("exec flower-superlink")
    with pytest.raises(BadInputError, match=r"certificate is for fl\.example\.org"):
        rewrite_scripts(tmp_path, "other.example.org", 9092)
    with pytest.raises(BadInputError, match="has no keys to keep"):
        rewrite_scripts(tmp_path / "server/app", "fl.example.org", 9092)
    assert rewrite_scripts(nodes[0], "fl.example.org", 9092) == [nodes[0]]
    assert rewrite_scripts(tmp_path, "fl.example.org", 9092) == [tmp_path / "server", *nodes]
    assert snapshot(tmp_path) == current


def test_a_key_replaces_its_namesake_only_from_the_folder_of_keys(tmp_path):
    def registered(name):
        (path := tmp_path / name).parent.mkdir(exist_ok=True)
        path.write_bytes(write_node_key(tmp_path / "key"))
        register(tmp_path, [path, path])
        return {name: site.key for name, site in Sites(tmp_path).read().items()}

    first, second = registered("nodes/a.pub"), registered("nodes/a.pub")
    assert first.keys() == second.keys() == {"a"} and first != second
    assert registered("elsewhere/a.pub") == second | {"a (2)": ANY}
