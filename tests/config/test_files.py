from pathlib import Path

import pytest
import yaml

from fedpersonal.config.experiment import Experiment
from fedpersonal.config.files import read_experiment, split_overrides
from fedpersonal.errors import BadInputError

ROOT = Path(__file__).parents[2]
FILE = """\
dataset: {name: cifar100, zeta: 0.5}
methods:
  - local
  - {name: afml, label: AFML v1.5, server_rate: 1e-3}
rounds: 7
"""


def read(tmp_path, *overrides, content=FILE):
    path = tmp_path / "experiment.yaml"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return read_experiment(path, overrides)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_a_file_reads_the_same_however_it_is_saved(tmp_path, encoding, line_end):
    experiment = read(tmp_path, content=FILE.replace("\n", line_end).encode(encoding))
    assert [method.label for method in experiment.methods] == ["local", "AFML v1.5"]
    assert experiment.methods[1].server_rate == 0.001
    assert (experiment.dataset.zeta, experiment.model.name, experiment.rounds) == (0.5, "vgg", 7)


def test_numbers_are_read_as_they_look(tmp_path):
    assert read(tmp_path, "seeds=[010, 08]").seeds == [10, 8]
    with pytest.raises(BadInputError, match="rounds: must be a valid integer, but it is '1:30'"):
        read(tmp_path, "rounds=1:30")
    own = "dataset: {name: own, path: a.csv, label: 2024, user: NO}\nmethods: local"
    assert read(tmp_path, "dataset.user=a", content=own).dataset.label == "2024"
    with pytest.raises(BadInputError, match=r"dataset.user: .* quotation marks"):
        read(tmp_path, content=own)


def test_overrides_reach_every_level(tmp_path):
    experiment = read(
        tmp_path,
        "dataset.zeta=1",
        "methods.AFML v1.5.inner_rate=2e-2",
        "methods.local.epochs=3",
        "model.size=full",
        "model.latent=9",
        "seeds=4",
        "sweep.dataset.support=[0.2, 0.8]",
    )
    assert (experiment.dataset.zeta, experiment.seeds) == (1.0, [4])
    assert (experiment.methods[0].epochs, experiment.methods[1].inner_rate) == (3, 0.02)
    assert (experiment.model.latent, experiment.model.hidden) == (9, 512)
    assert experiment.sweep == {"dataset.support": [0.2, 0.8]}


def test_picking_methods_keeps_their_settings_and_drops_the_others_sweeps(tmp_path):
    experiment = read(tmp_path, "sweep.methods.local.epochs=[1, 2]", "methods=[AFML v1.5, fedmaml]")
    assert [trial.method.name for trial in experiment.trials] == ["afml", "fedmaml"]
    assert experiment.methods[0].server_rate == 0.001


def test_a_methods_sweep_multiplies_that_method_alone(tmp_path):
    sweep = "sweep={dataset.zeta: [0, 1], methods.local.epochs: [1, 2]}"
    trials = read(tmp_path, sweep, "seeds=[0, 1]").trials
    found = [(c.settings.dataset.zeta, c.seed, getattr(c.method, "epochs", None)) for c in trials]
    assert found == [
        (z, seed, epochs) for z in (0, 1) for seed in (0, 1) for epochs in (1, 2, None)
    ]


@pytest.mark.parametrize(
    "sweep",
    [
        "{}",
        "{model.size: [small, full]}",
        "{model.name: [vgg, mlp]}",
        "{dataset.partition: [sc-non-iid, iid, dirichlet]}",
        "{methods.fedper-meta.order: [hessian-free, exact]}",
    ],
)
def test_the_resolved_settings_give_the_same_trials(tmp_path, sweep):
    experiment = read(tmp_path, "dataset=cifar100", "methods=[fedper-meta]", f"sweep={sweep}")
    again = Experiment.parse(yaml.safe_load(yaml.safe_dump(experiment.resolved())))
    jobs = [(trial.job.model_dump(), trial.method.model_dump()) for trial in experiment.trials]
    assert jobs == [(trial.job.model_dump(), trial.method.model_dump()) for trial in again.trials]
    assert len(set(map(str, jobs))) == len(jobs)
    assert again.resolved() == experiment.resolved()


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("round=3", "unknown key `round`; did you mean `rounds`"),
        ("dataset.zetta=1", "dataset: unknown key `zetta`; did you mean `zeta`"),
        ("runtime.engin=ray", "runtime: unknown key `engin`; did you mean `engine`"),
        ("engine=ray", "unknown key `engine`; did you mean `runtime.engine`"),
        ("lazy=true", "unknown key `lazy`; did you mean `dataset.lazy`"),
        ("methods.local.epoch=1", "methods.local: unknown key `epoch`; did you mean `epochs`"),
        ("methods.locl.epochs=1", "no method is called `locl`; did you mean `local`"),
        ("methods.epochs=1", "write methods.LABEL.KEY"),
        ("methods=[fedavg]", "unknown name `fedavg`; did you mean `fedavg-ft`"),
        ("methods=[afml, afml]", "two are called `afml`"),
        ("methods=[]", "methods: .*at least 1"),
        ("methods=[{label: x}]", "a mapping with a `name`"),
        ("methods.local.label='=1+1'", "starts with a letter or digit"),
        ("methods=[{name: fedavg-ft, reptile_after: 7}]", "less than `rounds`"),
        ("methods=[{name: fedavg-ft, reptile_steps: 2}]", "no effect without `reptile_after`"),
        ("dataset.name=cifar", "did you mean `cifar100`"),
        ("dataset.zeta=1.5", "dataset.zeta: must be less than or equal to 1, but it is 1.5"),
        ("dataset.zeta=.nan", "dataset.zeta: must be"),
        ("dataset.support=1", "dataset.support: must be less than 1"),
        ("dataset.partition=iid", "`zeta` has no effect without `partition: sc-non-iid`"),
        ("dataset.examples_per_user=15", "at least twice `max_classes`"),
        ("model=lstm", "`lstm` cannot read cifar100"),
        ("model={name: mlp, channels: [1]}", "`channels` has no effect"),
        ("rounds=0", "rounds: must be greater than or equal to 1"),
        ("rounds=yes", "rounds: must be a valid integer, but it is True"),
        ("rounds=2.5", "rounds: must be a valid integer"),
        ("rounds.x=1", "`rounds` is a value"),
        ("rounds", "write KEY=VALUE"),
        ("seeds=[1, 1]", "seeds: 1 is given twice"),
        ("seeds=[1", r"--set seeds=\[1, line 1"),
        ("runtime=ray", "runtime: must be a mapping"),
        ("runtime.device=gpu", "must be 'auto', 'cpu' or 'cuda'"),
        ("users_per_round=501", "more than dataset.training_users"),
        ("sweep={dataset.zeta: [0, 2]}", "sweep at .*2.*dataset.zeta: must be less"),
        ("sweep={dataset.zetta: [0]}", "did you mean `zeta`"),
        ("sweep={methods.afml.noise: [true]}", "no method is called `afml`"),
        ("sweep={seeds: [0, 1]}", "cannot sweep `seeds`"),
        ("sweep={dataset.name: [digits]}", "cannot sweep `dataset.name`"),
    ],
)
def test_a_bad_setting_is_named_with_its_remedy(tmp_path, override, message):
    with pytest.raises(BadInputError, match=message) as raised:
        read(tmp_path, override)
    assert "\n" not in str(raised.value)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (FILE + "rounds: 8\n", "line 6, column 1: `rounds` is given twice"),
        (FILE + "runtime:\n\tengine: ray\n", "line 7.*spaces, not tabs"),
        (FILE + "seeds:\xa01\nusers_per_round: 2\n", "line 6 has a no-break space"),
        ("", "expected settings"),
        ("rounds: 3", "dataset: this key is required"),
        ("# caf\xe9\n".encode("cp1252") + FILE.encode(), "save the file as UTF-8"),
        ("dataset: !!python/name:os.getcwd", "line 1"),
        ("[" * 5000, "nested 32 deep"),
    ],
    ids=range(8),
)
def test_a_bad_file_is_named(tmp_path, content, message):
    with pytest.raises(BadInputError, match=f"experiment.yaml.*{message}"):
        read(tmp_path, content=content)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(BadInputError, match=r"cannot read .*none\.yaml"):
        read_experiment(tmp_path / "none.yaml")


def test_flowers_one_string_holds_several_overrides():
    text = " rounds=5  methods=[afml, {name: local, epochs: 2}] methods.fedavg-ft.local_rate=1"
    assert split_overrides(text) == [
        "rounds=5",
        "methods=[afml, {name: local, epochs: 2}]",
        "methods.fedavg-ft.local_rate=1",
    ]
    assert split_overrides("") == []


@pytest.mark.parametrize("path", sorted(ROOT.glob("experiments/**/*.yaml")), ids=lambda p: p.name)
def test_the_shipped_experiments_are_valid(path):
    assert read_experiment(path).trials


def test_setting_a_swept_key_ends_its_sweep():
    experiment = read_experiment(None, ["methods=[afml]", "sweep.rounds=[1, 2]", "rounds=50"])
    assert [trial.rounds for trial in experiment.trials] == [50]


def test_the_demos_rates_stay_with_digits():
    on_digits, on_cifar = (
        read_experiment(None, ["methods=[afml]", f"dataset.name={name}"]).methods[0].inner_rate
        for name in ("digits", "cifar100")
    )
    assert (on_digits, on_cifar) == (0.6, 0.3)


def test_a_federated_starts_settings_can_be_swept():
    overrides = ["methods=[{name: pl, start: afml}]", "sweep.methods.pl.start.inner_rate=[1, 2]"]
    assert [trial.method.start.inner_rate for trial in read_experiment(None, overrides).trials] == [
        1,
        2,
    ]


@pytest.mark.parametrize(
    "text",
    [
        "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60)),
        "a: " + "[" * 5000,
        "a: &a [*a]",
        "#" * 2**21,
    ],
    ids=["aliases", "nesting", "a loop", "size"],
)
def test_yaml_has_limits(text, tmp_path):
    (tmp_path / "a.yaml").write_text(text)
    with pytest.raises(BadInputError, match=r"nested 32 deep|over the limit"):
        read_experiment(tmp_path / "a.yaml")
