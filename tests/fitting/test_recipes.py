"""Which methods `fit` plans, also for the settings that release 207e003 took."""

from pathlib import Path

import pytest

from fedpersonal.datasets.own import reading_anew
from fedpersonal.fitting.recipes import plan

TABLE = {"path": str(Path(__file__).with_name("cases") / "base.csv")}
TABLE |= {"user": "person", "label": "answer"}


@pytest.fixture(scope="module")
def datasets(tmp_path_factory):
    folder = tmp_path_factory.mktemp("histories")
    for user in "ab":
        (folder / user).write_text("ls\ncd\nvi\n" * 20)
    return {"table": TABLE, "tokens": {"path": str(folder)}}


def planned(dataset, *overrides):
    with reading_anew():
        return {method.label: method for method in plan(dataset, overrides).methods}


@pytest.mark.parametrize(
    ("kind", "override", "label", "fields", "networks"),
    [
        ("table", "methods.local.epochs=3", "local", {"name": "local", "epochs": 3}, True),
        ("table", "methods.local.rate=0.3", "local", {"name": "local", "rate": 0.3}, True),
        ("table", "methods.shared.local_rate=0.3", "shared", {"local_rate": 0.3}, True),
        ("table", "methods.fine-tuned.epochs=2", "fine-tuned", {"epochs": 2}, True),
        ("table", "methods=[fine-tuned]", "fine-tuned", {"after": "shared"}, True),
        ("table", "methods=fine-tuned", "fine-tuned", {"after": "shared"}, True),
        ("table", "methods=[shared, afml]", "afml", {"name": "afml"}, True),
        ("table", "model=mlp", "mixed", {"effects": True}, True),
        ("table", "methods=[{name: local}]", "local", {"name": "local"}, True),
        ("table", "methods.forest.trees=3", "forest", {"trees": 3}, False),
        ("table", "methods=[shared, local, forest]", "forest", {"name": "forest"}, False),
        ("table", "methods=[{name: mixed, slopes: 0}]", "mixed", {"slopes": 0}, False),
        ("table", "methods.shared.steps=3", "shared", {"steps": 3, "effects": False}, False),
        ("table", "rounds=3", "local", {"name": "ridge"}, False),
        ("tokens", "methods.ngram.order=3", "ngram", {"order": 3}, True),
        ("tokens", "methods=[ngram]", "ngram", {"pooled_weight": 0}, True),
        ("tokens", "methods.ngram-mix.order=3", "ngram-mix", {"order": 3}, True),
        ("tokens", "methods.local.batch_size=3", "local", {"name": "local"}, True),
        ("tokens", "rounds=3", "context-mixing", {"after": "shared"}, False),
    ],
)
def test_a_setting_reaches_its_method_and_no_row_moves(
    kind, override, label, fields, networks, datasets
):
    methods = planned(datasets[kind], override)
    assert methods[label].model_dump(include=set(fields)) == fields
    assert methods["shared"].uses_network == methods["local"].uses_network == networks
    assert not any(method.shares_samples for method in methods.values())
