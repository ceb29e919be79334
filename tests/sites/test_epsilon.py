"""Sites in a run with an epsilon: what leaves them, and their own account of it."""

import json
import math

import pytest
import torch
from fitting.making import write
from sites.together import COLUMNS, HEADER, Together, rows

import fedpersonal
from fedpersonal import protocol
from fedpersonal.deployment.invitations import VERSION, Invitation
from fedpersonal.errors import BadInputError
from fedpersonal.privacy.ledger import Charge, Ledger, Spending
from fedpersonal.privacy.sums import SUM
from fedpersonal.sites import join
from fedpersonal.sites.choices import Choices
from fedpersonal.sites.site import Site, SiteData, kind_of
from fedpersonal.sites.terms import Terms
from fedpersonal.storage import digest

BY_ROW = ["privacy.epsilon=4", "privacy.unit=row"]
DECLARED = ["dataset.declared={answer: ['no', 'yes'], hours: {low: 0, high: 12}, colour: [red]}"]


def tables(folder, each=20, seed=0):
    folder.mkdir(exist_ok=True)
    found = {name: rows(at + seed, ["ann"], each) for at, name in enumerate(["north", "south"])}
    found["north"][0][2] = "XYZZY"
    return {name: write(folder / f"{name}.csv", own, HEADER) for name, own in found.items()}


def spent(folder):
    return json.loads((folder / "run.json").read_text())["privacy"]


def test_sites_learn_together_and_count_it_themselves_though_one_restarts(tmp_path):
    together, seen = Together(tmp_path, tables(tmp_path, 1500), BY_ROW), set()

    def lose_the_reply(name, message):
        if name != "north" or (kind := kind_of(message)) in seen:
            return False
        seen.add(kind)
        together.start(name)
        return kind in ("counting", "shared: sum of gradients")

    together.after = lose_the_reply
    together.run()
    record = spent(tmp_path / "server")
    assert 3.95 < record["epsilon"] == record["epsilon_against_server"] <= 4
    for site in ("north", "south"):
        assert Ledger.read(tmp_path / site).epsilon("row") == pytest.approx(record["epsilon"])
        assert Ledger.read(tmp_path / site).epsilon("user") == math.inf
        assert spent(tmp_path / site) == record and not (record["seeded"] or record["simulated"])
    assert b"XYZZY" not in together.sent and b'"ann"' not in together.sent
    asked = write(tmp_path / "new.csv", [["new", 1, "red", ""], ["new", 11, "red", ""]], HEADER)
    assert fedpersonal.predict(tmp_path / "north", asked)["prediction"] == ["no", "yes"]


NETWORK = ["model=mlp", "rounds=2", "methods.local.epochs=1", "methods=[local]"]


@pytest.mark.parametrize(
    "settings",
    [
        ["privacy.epsilon=4"],
        pytest.param(["privacy.epsilon=4", *NETWORK], marks=pytest.mark.exhaustive),
        pytest.param(
            ["privacy.epsilon=4", "privacy.secure_sums=true"], marks=pytest.mark.exhaustive
        ),
        pytest.param([*BY_ROW, *NETWORK], marks=pytest.mark.exhaustive),
    ],
)
def test_but_for_the_noisy_sums_other_rows_give_the_same_answers(tmp_path, settings):
    def answers(name, each, seed):
        files = tables(tmp_path / name, each, seed)
        together = Together(tmp_path / name, files, [*settings, *DECLARED]).run()
        unit = together.terms.privacy.unit
        assert 3.9 < Ledger.read(tmp_path / name / "north").epsilon(unit) <= 4
        bodies = [json.loads(text) for own in together.replies for text in own["config"].values()]
        for body in bodies:
            for random in ("version", "data_hash", "keys", "answer"):
                body.pop(random, None)
            for result in body.get("results", ()) if unit == "row" else ():
                result.pop("weight", None)  # a noisy count
        return sorted(map(json.dumps, bodies))  # sites register in any order

    assert answers("few", 9, 0) == answers("many", 40, 3)


def test_noise_is_new_each_time_and_of_the_stated_size(tmp_path):
    """The organizer's seed is ignored. Ids give a sum many values that no row touches."""
    settings = [*BY_ROW, DECLARED[0].replace("[red]", "ids")]
    together, sums = Together(tmp_path, tables(tmp_path), settings), []

    def seeded(name, message):
        if kind_of(message) == "shared: sum of moments":
            change(message, lambda keys: keys["aggregator"].update(seed=1))

    def keep(name, message):
        if kind_of(message) == "shared: sum of moments":
            sums.append(protocol.read_tensors(together.replies[-1])[f"0/{SUM}"][100:])
        if len(sums) == 2:
            raise KeyboardInterrupt

    together.before, together.after = seeded, keep
    with pytest.raises(KeyboardInterrupt):
        together.run()
    stated = spent(tmp_path / "server")["releases"][1]["noise_multiplier"]
    assert [float(own.std()) for own in sums] == pytest.approx([stated] * 2, rel=0.04)
    assert abs(torch.corrcoef(torch.stack(sums))[0, 1]) < 0.05


def change(message, edit):
    config = message.content["config"]
    edit(keys := json.loads(config["fedpersonal.Request"]))
    config["fedpersonal.Request"] = json.dumps(keys)


@pytest.mark.parametrize(
    ("edit", "refusal"),
    [
        (lambda keys: keys["aggregator"].update(noise_multiplier=0.5), "more than epsilon 4"),
        (lambda keys: keys["aggregator"].update(sensitivity=0.01), "more than epsilon 4"),
        (lambda keys: keys["aggregator"].update(node_variance=0.0), "without this site's noise"),
        (lambda keys: keys["aggregator"].update(masked=True), "without this site's noise"),
        (lambda keys: keys.update(task="sum of histograms"), "without this site's noise"),
        (lambda keys: keys.update(users=keys["users"] * 2), "without noise"),
        (lambda keys: keys["privacy"].update(epsilon=5.0), "other settings"),
    ],
)
def test_a_site_sends_nothing_that_its_invitation_does_not_pay_for(tmp_path, edit, refusal):
    together = Together(tmp_path, tables(tmp_path), [*BY_ROW, *DECLARED])
    together.before = lambda name, sent: "sum of" in kind_of(sent) and change(sent, edit)
    with pytest.raises(BadInputError, match=refusal):
        together.run()
    assert not any(own.array_records for own in together.replies)
    assert not Ledger.read(tmp_path / "north").runs


def test_a_run_that_begins_anew_needs_a_new_grant(tmp_path):
    together = Together(tmp_path, files := tables(tmp_path), [*BY_ROW, *DECLARED])

    def other_data(name, message):
        if (name, kind_of(message)) == ("south", "shared: sum of moments") and not stops:
            write(files[name], rows(9), HEADER)
            (tmp_path / name / ".work" / "plan.json").unlink(missing_ok=True)
            together.start(name)

    def grant(name, error):
        stops.append((name, str(error)))
        data = SiteData(name, together.terms, Choices(files[name]))
        together.sites[name] = Site(data, tmp_path / name, digest(data.digest), renews=True)

    stops, together.before, together.on_stop = [], other_data, grant
    together.run()
    assert [name for name, _ in stops] == ["north"] and "with --update" in stops[0][1]
    ledger = Ledger.read(tmp_path / "north")
    assert len(ledger.runs) == 2 and 4.2 < ledger.epsilon("row") < 5


def invitation(settings):
    terms = Terms.of(COLUMNS, None, settings).model_dump(mode="json")
    return Invitation.model_construct(
        site="north", address="host:1", version=VERSION, settings=terms
    )


@pytest.mark.parametrize(
    ("settings", "choices", "refusal"),
    [
        ([], {"caps": {"user": 9}}, "--max-epsilon is 9.*no guarantee for a user"),
        (BY_ROW, {"caps": {"user": 9}}, "no guarantee for a user"),
        (BY_ROW, {"caps": {"row": 3}}, "--max-row-epsilon is 3.*would be 4 at"),
        (["privacy.epsilon=4"], {"caps": {"row": 4}}, "for a row would be 9"),
        (BY_ROW, {"caps": {"row": math.nan}}, "a number above 0"),
        (BY_ROW, {"scores": True}, "test scores get no noise"),
        ([*BY_ROW, "privacy.seeded=true"], {}, "each site draws its own noise"),
    ],
)
def test_join_refuses_before_it_connects(tmp_path, settings, choices, refusal):
    with pytest.raises(BadInputError, match=refusal):
        join.join(
            invitation(settings), Choices(tables(tmp_path)["north"], **choices), tmp_path / "out"
        )
    assert not (tmp_path / "out").exists()


def test_the_cap_counts_earlier_runs(tmp_path, capsys):
    file, folder = tables(tmp_path)["north"], tmp_path / "out"
    earlier = Spending(unit="row", releases=[Charge(what="all", noise_multiplier=1.1)])
    Ledger(runs={"earlier": earlier}).write(folder)
    join.check_site(invitation(BY_ROW), Choices(file, caps={"row": 6}), folder)
    told = " ".join(capsys.readouterr().out.split())
    assert "Any one row, though not a user as a whole, is protected, with epsilon 4" in told
    assert "Histograms of colour, hours, answer" in told and "XYZZY" not in told
    assert "With this one, the 2 runs of this folder together have epsilon 5.9" in told
    with pytest.raises(BadInputError, match="and the earlier ones in"):
        join.check_site(invitation(BY_ROW), Choices(file, caps={"row": 5}), folder)
    (folder / "privacy.json").write_text('{"format": 1, "runs": {"earlier": {"unit": "ro')
    with pytest.raises(BadInputError, match="unknown what earlier runs have spent"):
        join.check_site(invitation(BY_ROW), Choices(file), folder)
