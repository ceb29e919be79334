"""Tables as people really save them."""

import json
from datetime import date

import numpy as np
import pytest
from fitting.making import HEADER, content, read, read_table, table_rows, write
from hypothesis import given
from hypothesis import strategies as st

from fedpersonal.datasets.own import limits
from fedpersonal.datasets.own.formats import read_table as read_cells
from fedpersonal.datasets.own.reader import Reader
from fedpersonal.datasets.own.summary import summary
from fedpersonal.errors import BadInputError

ROWS = table_rows()


def changed(columns, change):
    return [[change(c) if at in columns else c for at, c in enumerate(row)] for row in ROWS]


def dated(style):
    return changed({4}, lambda text: date.fromisoformat(text).strftime(style))


COMMAS = changed({1, 2}, lambda text: text.replace(".", ","))
GROUPED = changed({2}, lambda text: text and f"{float(text):,}")
SAVED = {
    "semicolons": (ROWS, {"delimiter": ";"}),
    "tabs": (ROWS, {"delimiter": "\t"}),
    "decimal commas": (COMMAS, {"delimiter": ";"}),
    "quoted decimal commas": (COMMAS, {}),
    "thousands": (GROUPED, {}),
    **{e: (ROWS, {"encoding": e}) for e in ("utf-8-sig", "utf-16", "utf-16-le", "cp1252")},
    **{repr(end): (ROWS, {"lineterminator": end}) for end in ("\n", "\r")},
    "blank rows": ([[], *ROWS[:5], [""] * 6, [" "], *ROWS[5:], []], {}),
    "a title": ([[], HEADER, *ROWS], {"header": ["Answer, by person", "", ""]}),
    "a title like a column": ([HEADER, *ROWS], {"header": ["answer"]}),
    "joined files": ([*ROWS[:9], HEADER, *ROWS[9:]], {}),
    "a title that lists columns": ([HEADER, *ROWS], {"header": ["Columns: x", *HEADER[::5]]}),
    "joined in capitals": (
        [*ROWS[:9], [f"\ufeff{n}" if n == "person" else n.upper() for n in HEADER], *ROWS[9:]],
        {},
    ),
    "another order": ([row[::-1] for row in ROWS], {"header": HEADER[::-1]}),
    "a no-break space": (changed({3}, lambda text: text.replace(" ", "\N{NO-BREAK SPACE}")), {}),
    "spaces": (changed(range(6), " {}\N{NO-BREAK SPACE}".format), {}),
    "capitals": (ROWS, {"header": [f" {name.upper()}" for name in HEADER]}),
    "an empty last column": ([[*row, ""] for row in ROWS], {"header": [*HEADER, ""]}),
    **{m: (changed({2, 3}, lambda text, m=m: text or m), {}) for m in ("?", "NA", "n/a")},
    **{
        s: (dated(s), {})
        for s in (
            "%d.%m.%Y",
            "%m/%d/%y",
            "%d/%m/%Y",
            "%b %d, %Y",
            "%Y%m%d",
            "%d%m%Y",
            "%a %d/%m/%Y",
            "4:00 pm %d %m %Y",
            "%Y:%m:%d 10:00:00",
            "%d/%b/%Y:20:00:00 +0100",
            "%d-%b-%y",
            "%d%b%Y",
            "%d%b%Y:10:00:00",
            "%Y年%m月%d日",
        )
    },
}


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    return content(read_table(write(tmp_path_factory.mktemp("clean") / "a.csv", ROWS), time="when"))


@pytest.mark.parametrize("way", SAVED)
def test_it_reads_as_the_clean_file(way, tmp_path, clean):
    rows, options = SAVED[way]
    assert content(read_table(write(tmp_path / "a.csv", rows, **options), time="when")) == clean


@pytest.mark.parametrize(("style", "order"), [("%d%m%y", "day-first"), ("%-m%d%y", "month-first")])
def test_six_digits_are_dates_when_told_and_get_a_note_otherwise(style, order, tmp_path, clean):
    path = write(tmp_path / "a.csv", dated(style))
    assert content(read_table(path, time="when", dates=order)) == clean
    assert any("read as numbers" in note for note in read_table(path, time="when").source.notes)


def test_json_lines_and_a_file_for_each_user_read_as_the_table(tmp_path, clean):
    def record(row):
        typed = [row[0], float(row[1]), float(row[2]) if row[2] else None, *row[3:]]
        return json.dumps(dict(zip(HEADER, typed, strict=True)))

    (tmp_path / "a.jsonl").write_text("\n".join(map(record, ROWS)) + "\n\n")
    assert content(read_table(tmp_path / "a.jsonl", time="when")) == clean
    for user in {row[0] for row in ROWS}:
        write(tmp_path / "by" / f"{user}.csv", [r[1:] for r in ROWS if r[0] == user], HEADER[1:])
    (tmp_path / "by/.DS_Store").write_bytes(b"\0")
    assert content(read(tmp_path / "by", label="answer", time="when")) == clean


def test_each_file_has_its_own_decimal_mark_and_subfolders_are_users(tmp_path, clean):
    for user, rows, separator in (("007", ROWS, ","), ("7", COMMAS, ";"), ("Zoë", ROWS, "\t")):
        own = [row[1:] for row in rows if row[0] == user]
        write(tmp_path / user / "data.csv", own, HEADER[1:], delimiter=separator)
    for name in ("notes.xlsx", "runs/first/.lock", "runs/first/users.csv"):
        write(tmp_path / name, [])
    population = read(tmp_path, label="answer", time="when")
    assert content(population) == clean
    assert [file.name for file in population.source.skipped] == ["notes.xlsx"]


def test_windows_1252_that_is_partly_valid_utf_8(tmp_path):
    path = write(tmp_path / "a.csv", table_rows(["José", "CAFÉ’S"]), encoding="cp1252")
    assert read_table(path).source.users == ["CAFÉ’S", "José"]


def test_one_and_one_point_zero_are_one_class_and_a_few_prices_are_none(tmp_path):
    rows = [[*row[:5], ["0", "1", "0.0", "1.0"][n % 4]] for n, row in enumerate(ROWS)]
    assert read_table(write(tmp_path / "a.csv", rows)).book.labels == ["0", "1"]
    rows = [[*row[:5], 1000 * n] for n, row in enumerate(ROWS[:20])]
    assert read_table(write(tmp_path / "b.csv", rows)).schema.task == "regression"


def test_user_ids_are_text(clean):
    assert [user.id for user in clean[0]] == ["007", "7", "Zoë"]


def with_cell(row, column, text, rows=ROWS):
    return [
        [text if (r, c) == (row, column) else x for c, x in enumerate(own)]
        for r, own in enumerate(rows)
    ]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (with_cell(2, 1, "1.7m"), "line 4, column `height`: '1.7m' is not a finite number"),
        (with_cell(2, 1, "inf"), "line 4, column `height`: 'inf' is not a finite number"),
        (with_cell(2, 1, "1,7"), "line 4, column `height`: '1,7' has a decimal comma, but"),
        (changed({1, 2}, lambda text: "1,234"), "line 2, column `height`: '1,234' may be a"),
        (changed({4}, lambda text: "01/02/2024"), "line 2, column `when`: '01/02/2024' may be"),
        (with_cell(3, 4, "soon"), "line 5, column `when`: 'soon' is no date"),
        (with_cell(3, 4, ""), "line 5, column `when`: '' is no time"),
        (with_cell(0, 4, "03/25/2024", dated("%d/%m/%Y")), "line 2, .* is no day-first date"),
        (with_cell(1, 0, ""), "line 3, column `person`: '' names no user"),
        ([ROWS[0], ROWS[1][:4]], "line 3: it has 4 cells, and the header has 6"),
        (changed({5}, lambda text: "same"), "every training row has the label 'same'"),
        (dated("%y-%m-%d"), "may be day-first or year-first"),
        (dated("%b %d 13:00"), "is no date"),
        (changed({2}, lambda text: text or "-"), "column `income`: '-' .* dataset.missing"),
        ([], "has no rows"),
    ],
)
def test_what_is_wrong_or_ambiguous_is_named(rows, message, tmp_path):
    with pytest.raises(BadInputError, match=f"a.csv.*{message}"):
        read_table(write(tmp_path / "a.csv", rows), time="when")


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "is empty"),
        (b'person,answer\na,"yes\nb,no\n', "line 2: a quotation mark is never closed"),
        (b"person,answr\n", "no column `answer`; did you mean `answr`"),
        (b"person,answer,x,X\n", "2 columns are called `x`"),
        (b'person,x,answer\na,",1\nb,2,0\nc,",1\n', "line 2: a quotation mark seems to take in"),
        (b"person,answer,x,\na,b,1,5\n", "line 2: it has 4 cells, and the header has 3"),
        (b"PK\x03\x04", "cannot be read as a compressed file"),
        (b"PK\x03\x04 xl/workbook.xml", "cannot be read as a workbook"),
        (b"person,answer\n\xe9,\x81\n", "line 2: unreadable character"),
        (b'{"person": 1}\n{"person": \n', "line 3, column 1: this is not JSON"),
        (
            b"person,answer," + b",".join(b"%d" % n for n in range(limits.MAX_COLUMNS)),
            "over the limit",
        ),
    ],
    ids=range(11),
)
def test_a_broken_file_is_refused(data, message, tmp_path):
    (tmp_path / "a.csv").write_bytes(data)
    with pytest.raises(BadInputError, match=message):
        read_table(tmp_path / "a.csv")


def test_size_and_classes_have_limits(tmp_path):
    with (tmp_path / "huge.csv").open("wb") as file:
        file.truncate(limits.MAX_BYTES + 1)
    rows = [["a", str(n % 7), f"class {n}"] for n in range(2 * limits.MAX_CLASSES)]
    for path in (tmp_path / "huge.csv", write(tmp_path / "a.csv", rows, ["person", "x", "answer"])):
        with pytest.raises(BadInputError, match="over the limit"):
            read_table(path)


def test_useless_and_leaking_columns_are_dropped_with_their_reasons(tmp_path):
    header = [*HEADER, "counter", "restarting", "constant", "uuid", "postcode", "stars"]
    rows = [[*row, n, n % 25, 5, f"id{n}", f"0{n % 3}", n % 5] for n, row in enumerate(ROWS)]
    np.random.default_rng(0).shuffle(rows)
    population = read_table(write(tmp_path / "a.csv", rows, header), drop="INCOME")
    assert {name: why.split()[1] for name, why in population.book.dropped.items()} == {
        **{"income": "asked", "when": "holds", "counter": "counts"},
        **{"constant": "is", "uuid": "every"},
    }
    kinds = {column.name: bool(column.scaling) for column in population.book.columns}
    assert kinds == {
        "height": True,
        "city": False,
        "postcode": False,
        "stars": True,
        "restarting": True,
    }
    assert "counter" not in read_table(tmp_path / "a.csv", keep="counter").book.dropped


@pytest.mark.parametrize(
    ("labels", "task"),
    [
        (range(3), "classification"),
        (range(40), "classification"),
        (range(18, 58), "regression"),
        ([0.5, 1.5, 2.25], "regression"),
    ],
)
def test_numbers_are_classes_or_a_quantity(labels, task, tmp_path):
    rows = [["a", n % 11, labels[n % len(labels)]] for n in range(800)]
    path = write(tmp_path / "a.csv", rows, ["person", "x", "answer"])
    assert read_table(path).schema.task == task
    assert read_table(path, task="regression").schema.task == "regression"


def test_only_train_rows_shape_the_preprocessing(tmp_path):
    before = read_table(write(tmp_path / "a.csv", ROWS))
    tests = {row for own in before.splits.values() for row in own.held_out.tolist()}
    rows = [
        [r[0], "1e9", "", "Oslo", r[4], "giant"] if n in tests else r for n, r in enumerate(ROWS)
    ]
    after = read_table(write(tmp_path / "b.csv", rows))
    assert after.book == before.book
    assert "3 user(s) with test labels that training never saw" in "".join(summary(after))


def test_labels_that_look_alike_are_named(tmp_path):
    rows = [[*row[:5], "TALL"] if n % 4 == 0 else row for n, row in enumerate(ROWS)]
    path = write(tmp_path / "a.csv", rows)
    assert "count as one: tall = TALL" in "".join(summary(read_table(path)))
    assert read_table(path).book.labels == ["short", "tall"]
    assert "kept apart: TALL, tall" in "".join(summary(read_table(path, exact="answer")))


def test_time_splits_in_order(tmp_path):
    for own in read_table(write(tmp_path / "a.csv", ROWS), time="when").splits.values():
        days = [ROWS[row][4] for row in np.concatenate(own[1:])]
        assert days == sorted(days) and list(map(len, own[1:])) == [13, 3, 4]


texts = st.text(st.characters(codec="utf-8", exclude_characters="\0"), max_size=8).map(str.strip)


@given(
    rows=st.lists(st.lists(texts, min_size=3, max_size=3).filter(any), min_size=1),
    separator=st.sampled_from(",;\t"),
)
def test_any_text_survives(rows, separator, tmp_path_factory):
    header = ["first name", "second name", "third name"]
    path = write(tmp_path_factory.mktemp("any") / "a.csv", rows, header, delimiter=separator)
    assert read_cells([path], header[:1], Reader()).cells.to_numpy().tolist() == rows


@given(
    sizes=st.lists(st.integers(1, 30), min_size=1, max_size=6),
    seed=st.integers(0, 9),
    share=st.floats(0.05, 0.95),
)
def test_each_row_has_one_split_and_each_user_a_train_row(sizes, seed, share, tmp_path_factory):
    rows = [
        [f"u{u}", n * n % 97, n % 2] for u, size in enumerate([*sizes, 400]) for n in range(size)
    ]
    path = write(tmp_path_factory.mktemp("split") / "a.csv", rows, ["person", "x", "answer"])
    splits = read_table(path, seed=seed, test_share=share).splits
    assert sorted(np.concatenate([p for own in splits.values() for p in own[1:]])) == [
        *range(len(rows))
    ]
    for user, own in splits.items():
        assert {rows[row][0] for row in np.concatenate(own[1:])} == {user} and len(own.train)


@pytest.mark.slow
def test_a_partitioner_of_flwr_datasets_makes_the_users(tmp_path):
    pytest.importorskip("flwr_datasets")
    path = write(tmp_path / "a.csv", ROWS)
    by_label = {"name": "PathologicalPartitioner", "num_partitions": 4, "partition_by": "answer"}
    by_label |= {"num_classes_per_partition": 1, "class_assignment_mode": "deterministic"}
    splits = read(path, label="answer", partitioner=by_label).splits.values()
    labels = [[ROWS[row][5] for row in np.concatenate(own[1:])] for own in splits]
    assert [len(set(own)) for own in labels] == [1] * 4 and sum(map(len, labels)) == len(ROWS)
    with pytest.raises(BadInputError, match="did you mean `IidPartitioner`"):
        read(path, label="answer", partitioner={"name": "IdPartitioner"})


def test_labels_that_would_decide_a_squared_error_are_named(tmp_path):
    def told(rows, **keys):
        path = write(tmp_path / "a.csv", rows)
        return "".join(summary(read_table(path, label="height", **keys)))

    coded = [[ROWS[0][0], "-999", *ROWS[0][2:]], *ROWS[1:]]
    assert "1 label(s) lie so far" in told(coded) and "-999 in " in told(coded)
    assert "so far" not in told(ROWS) + told(coded, missing=["-999"])
