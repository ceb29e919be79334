"""The folder that `fedpersonal new` writes. tests/end_to_end runs it under Flower."""

from pathlib import Path

from typer.testing import CliRunner

from fedpersonal import cli
from fedpersonal.config.files import read_experiment

PUBLISHED = Path(__file__).parents[2] / "experiments"


def test_a_new_project_has_the_demo_and_every_published_experiment(tmp_path):
    assert CliRunner().invoke(cli.app, ["new", str(tmp_path)]).exit_code == 0
    own = tmp_path / "experiment.yaml"
    assert read_experiment(own).resolved() == read_experiment(None).resolved()
    files = [
        {path.relative_to(root): path.read_bytes() for path in root.rglob("*.yaml")}
        for root in (tmp_path / "experiments", PUBLISHED)
    ]
    assert files[0] == files[1] and Path("cifar100-quick.yaml") in files[0]
    own.write_text("edited")
    assert CliRunner().invoke(cli.app, ["new", str(tmp_path)]).exit_code == 2
    assert own.read_text() == "edited"
