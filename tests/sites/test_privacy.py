"""Nothing leaves a site but what it was told would."""

import json
import logging

import pytest
from fitting.making import write
from sites.together import COLUMNS, FLOORS, HEADER, NETWORK, Together, rows, tables

import fedpersonal
from fedpersonal import protocol
from fedpersonal.errors import BadInputError
from fedpersonal.protocol import Reply
from fedpersonal.sites.choices import Choices
from fedpersonal.sites.site import SiteData, kind_of
from fedpersonal.sites.terms import Terms
from fedpersonal.storage import read_table

QUOTING = "sites.outside:Quoting"
ADVPL = "{name: advpl, warm_steps: 2, joint_steps: 2, closing_steps: 2, selector_steps: 3}"


def everything_in(folder):
    files = [file for file in folder.rglob("*") if file.is_file()]
    return b"".join(str(file.relative_to(folder)).encode() + file.read_bytes() for file in files)


def results_of(together):
    replies = (own for own in together.replies if protocol.holds(own, Reply))
    return [result for own in replies for result in protocol.read_body(own, Reply).results]


def test_rare_values_ids_and_error_texts_stay_at_the_site(tmp_path, caplog):
    """`dose` has too few values at north to be checked there, until it proves to hold numbers."""
    header, north = [*HEADER, "dose"], [[*row, ""] for row in rows(0, each=40)]
    for row in north[:4]:
        row[2] = "XYZZY-colour"
    north[5][3], north[6][4] = "XYZZY-label", "XYZZY-dose"
    south = [[*row, at % 17 / 4] for at, row in enumerate(rows(1))]
    files = {"north": tmp_path / "north.csv", "south": write(tmp_path / "south.csv", south, header)}
    write(files["north"], north, header)
    settings = [f"methods=[{{name: '{QUOTING}', label: mine, file: '{files['north']}'}}]"]
    allowed = {"imports": [QUOTING], "scores": True}
    together, stops = Together(tmp_path, files, settings, north=allowed, south=allowed), []

    def mend(name, error):
        stops.append(str(error))
        north[6][4] = ""
        write(files[name], north, header)
        together.start(name)

    together.on_stop = mend
    with caplog.at_level(logging.WARNING):
        together.run()
    assert len(stops) == 1
    assert "XYZZY-dose" in stops[0]
    kept = (tmp_path / "north" / "errors.txt").read_text()
    assert "'patient-ann': ValueError: cannot use 'XYZZY-colour'" in kept
    assert "XYZZY-dose" in kept
    logged = caplog.text
    assert "north has stopped (BadInputError)" in logged
    assert "ValueError: the site has the details" in logged
    seen = together.sent + everything_in(tmp_path / "server") + logged.encode()
    seen += everything_in(tmp_path / "south")
    assert b"blue" in together.sent
    assert b"xyzzy" not in seen.lower()
    assert b"patient-ann" not in together.sent + everything_in(tmp_path / "server")
    assert fedpersonal.predict(tmp_path / "north", files["north"])["prediction"]


def test_no_users_own_score_or_loss_leaves(tmp_path):
    together = Together(tmp_path, tables(tmp_path), [*NETWORK, "methods=[ridge]"]).run()
    assert not any(result.loss for result in results_of(together))
    told = {s for r in results_of(together) for own in r.scores.values() for s in own.values()}
    files = [*tmp_path.glob("north/validation/*.csv"), tmp_path / "north" / "users.csv"]
    own = {float(row["value"]) for file in files for row in read_table(file)}
    assert told
    assert len(own) > 10
    assert not told & own


def test_samples_leave_only_the_sites_that_consent_and_only_up_to_their_cap(tmp_path):
    files = tables(tmp_path, ["north", "south", "east"])
    settings = ["rounds=1", "methods.local.epochs=1", f"methods=[shared, local, {ADVPL}]"]
    consent = {"north": {"samples": 5}, "south": {"samples": 1000}}
    Together(tmp_path, files, settings, **consent).run()
    ledger = list(read_table(next(tmp_path.glob("server/sharing/*advpl/ledger.csv"))))
    pairs = {(row["giver"].partition("/")[0], row["receiver"].partition("/")[0]) for row in ledger}
    assert {("north", "south"), ("south", "north")} <= pairs
    assert not any("east" in pair for pair in pairs)
    assert len((tmp_path / "north" / "shared-samples.v1.txt").read_text().split()) == 5
    for site in files:
        scored = {row["method"] for row in read_table(tmp_path / site / "users.csv")}
        assert scored == {"shared", "local", "advpl", "selected"}


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"task": "export"}, "users' own models"),
        ({"task": "blend"}, "users' own models"),
        ({"task": "evaluate", "epochs": [0]}, "scores on test rows"),
        ({"method": {"name": "pl-rand", "label": "shared"}}, "the method `shared`"),
        ({"users": ["patient-ann"]}, "the unknown user"),
        ({"method": {"name": QUOTING, "label": "mine"}}, f"join with --imports {QUOTING}"),
    ],
)
def test_a_site_refuses_requests_beyond_what_it_was_told(changes, words, tmp_path):
    def change(name, message):
        if kind_of(message).startswith("shared"):
            config = message.content.config_records[protocol.CONFIG]
            config["fedpersonal.Request"] = json.dumps(
                json.loads(config["fedpersonal.Request"]) | changes
            )

    together = Together(tmp_path, tables(tmp_path))
    together.before = change
    with pytest.raises(BadInputError, match=words):
        together.run()
    assert not results_of(together)


def test_a_site_refuses_a_plan_with_other_methods_than_its_invitation_has(tmp_path):
    together = Together(tmp_path, tables(tmp_path))
    together.terms = Terms.of(COLUMNS, None, ["methods=[advpl]"])
    with pytest.raises(BadInputError, match=r"the method `advpl`.*beyond its invitation"):
        together.run()


@pytest.mark.parametrize(
    "setting", [f"methods=[{{name: '{QUOTING}', file: a}}]", "model=nets:mine"]
)
def test_a_site_imports_only_what_it_allows(setting, tmp_path):
    with pytest.raises(BadInputError, match="join with --imports"):
        Together(tmp_path, tables(tmp_path), [setting])


@pytest.mark.parametrize(
    ("settings", "choices", "said", "unsaid"),
    [
        ([], {}, "For `local`: nothing", "train rows in all"),
        (FLOORS, {"scores": True}, "Test scores, mistakes", "`mixed`"),
        (NETWORK, {"samples": 9}, "For `shared`: in each round, the mean change", "rows in all"),
        (["methods=[advpl]"], {}, "For `advpl`: no rows", "Test scores"),
        (["methods=[advpl]"], {"samples": 9}, "up to 9 train rows in all", "no rows"),
        ([], {"drop": ["colour"]}, "The column `hours`", "colour"),
    ],
)
def test_the_notice_follows_the_methods_and_the_consent(settings, choices, said, unsaid, tmp_path):
    own = Choices(tables(tmp_path)["north"], **choices)
    text = " ".join(SiteData("north", Terms.of(COLUMNS, None, settings), own).notice().split())
    assert said in text
    assert unsaid not in text
