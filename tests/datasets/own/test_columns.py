"""What a column is taken to be, and that only train rows decide it."""

import numpy as np
import pandas as pd
import pytest
from fitting.making import read_table
from sklearn.utils import murmurhash3_32

from fedpersonal.datasets.own.features import numeric_column
from fedpersonal.datasets.own.statistics import merge, number_statistics, text_statistics
from fedpersonal.datasets.own.summary import summary
from fedpersonal.datasets.own.values import Values
from fedpersonal.errors import BadInputError
from fedpersonal.schema import Schema

N = np.arange(300)
MIXED = np.random.default_rng(0).permutation(N)


@pytest.fixture
def read(tmp_path):
    def read(columns, **settings):
        usual = {"person": N // 30, "x": MIXED % 17 / 2, "answer": MIXED % 2}
        pd.DataFrame(usual | columns).to_csv(tmp_path / "a.csv", index=False)
        return read_table(tmp_path / "a.csv", **settings)

    return read


@pytest.mark.parametrize(
    ("name", "values", "kind", "is_input"),
    [
        ("movieId", MIXED % 40 * 7, "ids", True),
        ("ITEM_ID", N % 30, "ids", True),
        ("StockCode", ["85123A", *MIXED[1:] % 40], "ids", True),
        ("conv_id", [f"{n % 40}.0" if n % 9 else "95cb" for n in MIXED], "ids", True),
        ("product", MIXED % 40 / 4, "numbers", True),
        ("productid", MIXED % 40, "ids", True),
        ("area", [f"0{n % 9}115" for n in MIXED], "ids", True),
        ("questionid", MIXED % 40, "ids", True),
        ("id", MIXED * 7 % 100, "ids", True),
        ("school", MIXED % 13 + 6, "numbers", True),
        ("code", MIXED % 40, "numbers", True),
        ("lines_of_code", MIXED % 40, "numbers", True),
        ("id_length", MIXED % 40, "numbers", True),
        ("film", MIXED % 2, "numbers", True),
        ("index", MIXED * 7 % 100, "numbers", True),
        ("price", [f"₹{n % 90}" for n in MIXED], "numbers", True),
        ("paid", MIXED % 40, "numbers", True),
        ("visit", N % 30, "numbers", True),
        ("week", N, "numbers", True),
        ("rownames", N + 1, "ids", False),
        ("UNIQUE_ID", N % 30, "ids", False),
        ("order", [f"x{n}" for n in MIXED], "ids", False),
        ("weight", [f"{n % 50}.5 kg" for n in MIXED], "numbers", True),
        ("dose", [f"{n % 3} mg" for n in MIXED], "categories", True),
        ("born", [f"{n % 28 + 1} March 1990" for n in MIXED], "dates", False),
        ("comment", [f"it was good {n} times" for n in MIXED], "text", False),
    ],
)
def test_a_column_is_said_to_be_what_it_is(name, values, kind, is_input, read):
    dataset = read({name: values})
    assert (dataset.book.types[name], name not in dataset.book.dropped) == (kind, is_input)
    assert any(line.startswith(kind.title()) and name in line for line in summary(dataset))
    assert name not in read({name: values}, keep=name).book.dropped


def test_ids_without_a_telling_name_are_known_by_their_counts(read):
    random, rows = np.random.default_rng(0), np.arange(6000)
    popularity = random.lognormal(size=200)
    minutes = random.integers(0, 100, len(rows))
    columns = {
        "d": random.choice(200, len(rows), p=popularity / popularity.sum()),
        "x": minutes,
        "rounded": np.where(rows % 2, minutes, minutes // 5 * 5),
        "skewed": random.geometric(0.05, len(rows)),
        "of_the_user": random.integers(0, 100, 200)[rows // 30],
    }
    types = read(columns | {"person": rows // 30, "answer": rows % 2}).book.types
    assert types == dict.fromkeys(columns, "numbers") | {"d": "ids"}


def test_a_large_quantity_keeps_its_spread(read):
    small, large = (read({"answer": start + MIXED / 10}).book.target for start in (0, 1e10))
    assert large.scale == pytest.approx(small.scale)


def test_a_setting_changes_a_type(read):
    book = read({"movieId": MIXED % 9}, types={"MOVIEID": "numbers", "x": "categories"}).book
    assert {column.name: column.width for column in book.columns} == {"movieId": 1, "x": 17}


def test_time_is_an_input_where_it_counts_and_not_where_it_stamps(read):
    assert "t" in [column.name for column in read({"t": N % 30}, time="t").book.columns]
    assert "t" in read({"t": 1_700_000_000 + MIXED % 99}, time="t").book.dropped


@pytest.mark.parametrize(
    ("column", "values", "cell"),
    [
        ("x", MIXED % 43 + 10, "07"),
        ("answer", MIXED % 112 + 100, "099"),
        ("answer", MIXED % 5 + 1, "2.5"),
        ("answer", MIXED % 2, "maybe"),
        ("city", ["a", "b"] * 150, "A"),
        ("n", N, "3"),
        ("when", ["2024-01-02", "2024-01-03"] * 150, "soon"),
    ],
)
def test_test_rows_decide_nothing(column, values, cell, read):
    before, changed = read({column: values}), np.array(values, object)
    changed[np.concatenate([own.held_out for own in before.splits.values()])] = cell
    assert read({column: changed}).book == before.book


def test_one_leading_zero_makes_no_ids(read):
    values = np.array(MIXED % 43 + 10, object)
    values[read({}).splits["0"].train[0]] = "07"
    assert read({"x": values}).schema.input_shape == (1,)


def test_ratings_are_ordered_classes(read):
    book = read({"answer": MIXED % 10 + 1}).book
    assert book.ordered and book.labels == [str(n) for n in range(1, 11)]
    assert not read({"answer": MIXED % 5}, task="classification").book.ordered
    with pytest.raises(BadInputError, match="ordinal labels are numbers"):
        read({"answer": ["a", "b"] * 150}, task="ordinal")


@pytest.mark.parametrize(
    ("spellings", "classes"),
    [
        (["1", "1", "1.00", "0", "0", "+1", "1e0", "0,0"], ["0", "1"]),
        (["True", "True", "TRUE", "False", "False", "false"], ["False", "True"]),
        (["Café", "Café", "CAFE\u0301", "bar"], ["Café", "bar"]),
    ],
)
def test_spellings_of_one_value_are_one_class_or_category(spellings, classes, read):
    values = np.resize(spellings, len(N))
    book = read({"answer": values, "x": values}, categorical="x", task="classification").book
    assert book.labels == book.columns[0].categories == classes


@pytest.mark.parametrize(
    ("usual", "cell", "message"),
    [("{}%", "0.7", "a fraction or a percentage"), ("${}", "€7", "another unit")],
)
def test_numbers_in_another_unit_are_refused(usual, cell, message, read):
    with pytest.raises(BadInputError, match=f"line 301, column `x`: .* {message}"):
        read({"x": [*map(usual.format, MIXED[1:]), cell]})


def test_statistics_merge_across_machines_and_need_no_counts_to_scale():
    def statistics(rows):
        users, numbers = Values.of(pd.Series(N[rows] // 30)), MIXED[rows] % 17 / 2
        texts = Values.of(pd.Series(numbers).astype(str))
        return text_statistics(users, texts), number_statistics(
            users, Values.of(pd.Series(numbers))
        )

    for whole, *parts in zip(*map(statistics, (N, N[:90], N[90:])), strict=True):
        assert len(whole.sums) == 10
        one, merged = merge(whole), merge(*parts)
        assert dict(merged.counts) == dict(one.counts)
        assert merged.sums | {"rises": 0} == pytest.approx(one.sums | {"rises": 0})
    withheld = merge(whole._replace(counts=whole.counts[:9]))
    scaling = numeric_column("x", withheld, len(N), "").scaling
    values = MIXED % 17 / 2
    assert (scaling.center, scaling.scale) == pytest.approx((values.mean(), values.std()))


def sparse_inputs(dataset, name):
    names = np.concatenate([[own.name] * own.width for own in dataset.schema.columns])
    return dataset.encode(N)[:, names == name].astype(int)


def test_many_values_are_one_id_that_comes_last(read):
    items = np.array([f"i{n % 60:02}" for n in MIXED], object)
    test = read({}).splits["0"].held_out[0]
    items[test] = "new"
    dataset = read({"a": items, "b": ["p", "q"] * 150, "answer": MIXED % 5}, sparse=True)
    known = ["new", *dataset.book.columns[0].categories]
    assert dataset.schema.columns == (
        ("b", "categories", 2, 0),
        ("x", "number", 1, 0),
        ("a", "ids", 1, len(known)),
    )
    assert dataset.schema.ordered and dataset.schema.dense_width == 3
    assert sparse_inputs(dataset, "a")[:, 0].tolist() == [
        known.index(item) if item in known else 0 for item in items
    ]


def test_a_text_is_its_distinct_ngrams_with_words_first(read):
    texts = ["Go GO", "go", "", "x " + " ".join(f"w{n}" for n in range(900)), "\uff47\uff4f"]
    texts += [f"on day {n}" for n in N[5:]]
    dataset = read({"said": texts}, sparse=True)
    assert dataset.schema.columns[-1] == ("said", "text", 32, 2**17)
    twice, once, empty, long, wide = sparse_inputs(dataset, "said")[:5]
    word = abs(murmurhash3_32("go")) % (2**16 - 1) + 1
    parts = [abs(murmurhash3_32(own)) % 2**16 + 2**16 for own in (" go", "go ", " go ")]
    assert once.tolist() == wide.tolist() == [word, *sorted(parts)] + [0] * 28
    assert set(once) < set(twice) and np.count_nonzero(twice) == 5 and not empty.any()
    assert len(set(long)) == 32 and 0 < long.min() < long.max() < 2**16


@pytest.mark.parametrize(
    ("values", "kind"),
    [
        ([f"see you at {n}" if n % 4 == 0 else f"ok{n % 70}" for n in MIXED], "text"),
        ([f"今天天气很好我们去公园{chr(0x4E00 + n)}" for n in MIXED], "text"),
        ([f"{chr(0x4E00 + n % 150)}州市" for n in MIXED], "ids"),
        ([f"San Town{n % 150}" for n in MIXED], "ids"),
        ([f"{n:08x}-aa" for n in MIXED], None),
    ],
)
def test_chat_and_scripts_without_spaces_are_text_and_names_are_not(values, kind, read):
    kinds = {own.name: own.kind for own in read({"c": values}, sparse=True).schema.columns}
    assert kinds.get("c") == kind


def test_a_network_gets_text_as_vectors_that_are_alike_for_texts_that_are(read):
    texts = [f"{'a splendid meal' if n % 2 else 'dreadful service here'} {n}" for n in N]
    dataset = read({"said": texts}, ngrams=True)
    assert dataset.schema.columns[0] == ("said", "plain", 384, 0)
    vectors = dataset.encode(N)[:, :384] / 4
    assert vectors[0] @ vectors[2] > 0.7 > 0.3 > abs(vectors[0] @ vectors[1])


def test_a_schema_without_columns_agrees_with_the_one_that_has_them(read):
    schema, other = (read({name: MIXED % 7, "answer": MIXED % 5}).schema for name in "ab")
    assert schema.agrees_with(Schema(schema.task, schema.input_shape, schema.outputs))
    assert not schema.agrees_with(other) and Schema(**schema.as_json()) == schema
