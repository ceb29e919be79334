"""One table in every format, and text in any encoding."""

import gzip
import io
import json
import zipfile
from pathlib import Path
from unittest.mock import patch

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pytest
from fitting.making import HEADER, content, read, read_table, table_rows, write
from PIL import Image

from fedpersonal.config.own import OwnSettings
from fedpersonal.datasets.own import limits, load, pictures, reading_anew
from fedpersonal.datasets.own.summary import summary
from fedpersonal.errors import BadInputError

ROWS = table_rows()


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return write(tmp_path_factory.mktemp("plain") / "a.csv", ROWS)


@pytest.fixture(scope="module")
def frame(plain):
    return pd.read_csv(plain, dtype={"person": str}, parse_dates=["when"])


def said(dataset):
    return "\n".join(summary(dataset))


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return book


@pytest.mark.parametrize("suffix", ["parquet", "xlsx", "csv.gz", "csv.bz2", "csv.xz", "zip", "zst"])
def test_every_format_reads_as_the_csv_file(suffix, plain, frame, tmp_path):
    path = tmp_path / f"a.{suffix}"
    if suffix == "zst":
        path.write_bytes(pa.compress(plain.read_bytes(), "zstd", asbytes=True))
    else:
        writer = {"parquet": frame.to_parquet, "xlsx": frame.to_excel}.get(suffix, frame.to_csv)
        writer(path, index=False)
    assert content(read_table(path, time="when")) == content(read_table(plain, time="when"))
    path.write_bytes(path.read_bytes()[:-40])
    with pytest.raises(BadInputError, match=f"a.{suffix} cannot be read as"):
        read_table(path)


def test_users_files_may_differ_in_format_and_a_copy_is_skipped(plain, frame, tmp_path):
    own = {user: rows.drop(columns="person") for user, rows in frame.groupby("person")}
    own["007"].to_csv(tmp_path / "007.csv", index=False)
    own["007"].to_excel(tmp_path / "007.xlsx", index=False)
    own["7"].to_csv(tmp_path / "7.csv.gz", index=False)
    own["Zoë"].to_parquet(tmp_path / "Zoë.parquet")
    assert content(read(tmp_path, label="answer")) == content(read_table(plain))


def test_a_workbooks_table_is_found_and_two_are_ambiguous(plain, tmp_path):
    table = [["A title"], [], *([None, *row] for row in [HEADER, *ROWS])]
    book = workbook(path := tmp_path / "a.xlsx", notes=[["Read me"]], data=table)
    book["data"].merge_cells("B4:B23")
    book.save(path)
    assert content(read_table(path)) == content(read_table(plain))
    workbook(path, old=table[:9], new=table)
    with pytest.raises(BadInputError, match=r"sheets old, new .*dataset\.sheet"):
        read_table(path)
    assert content(read_table(path, sheet="New")) == content(read_table(plain))


def test_a_stored_number_is_not_read_with_the_decimal_comma_of_a_text(tmp_path):
    rows = [["a", 1.125 + n, f"{n},5", n % 2] for n in range(30)]
    workbook(path := tmp_path / "a.xlsx", data=[["person", "x", "y", "answer"], *rows])
    x, y = (column.scaling.center for column in read_table(path).book.columns)
    assert x - y == pytest.approx(0.625)
    workbook(path, data=[["person", "x", "y", "answer"], *([u, str(a), *r] for u, a, *r in rows)])
    assert read_table(path, keep="x").book.columns[0].scaling.center == pytest.approx(1000 * x)


def test_what_would_unpack_past_a_limit_is_refused(plain, frame, tmp_path):
    book = workbook(path := tmp_path / "a.xlsx", data=[HEADER, *ROWS])
    book["data"]["ALL1000000"] = "stray"
    book.save(path)
    with pytest.raises(BadInputError, match=r"number of cells .* over the limit"):
        read_table(path)
    (path := tmp_path / "a.csv.gz").write_bytes(gzip.compress(plain.read_bytes() * 9))
    with patch.object(limits, "MAX_BYTES", 9000), pytest.raises(BadInputError, match="unpacked"):
        read_table(path)
    frame.to_parquet(path := tmp_path / "a.parquet")
    with patch.object(limits, "MAX_CELLS", 99), pytest.raises(BadInputError, match="of cells"):
        read_table(path)
    with zipfile.ZipFile(path := tmp_path / "a.zip", "w") as archive:
        archive.write(plain, "a.csv"), archive.write(plain, "b.csv")
    with pytest.raises(BadInputError, match="holds 2 files"):
        read_table(path)


def test_running_out_of_memory_is_a_message(plain):
    with (
        patch.object(Path, "read_bytes", side_effect=MemoryError),
        pytest.raises(BadInputError, match=r"not enough memory to read .*a\.csv"),
    ):
        read_table(plain)


def test_the_data_is_read_once_for_all_seeds(plain):
    settings = OwnSettings(path=str(plain), user="person", label="answer")
    with (
        reading_anew(),
        patch.object(Path, "read_bytes", autospec=True, side_effect=Path.read_bytes) as reads,
    ):
        assert content(load(settings, 0)) != content(load(settings, 1))
    assert reads.call_count == 1


def test_a_file_that_is_not_unicode_is_shown_as_it_was_read(tmp_path):
    rows = [[r[0], r[1], r[5]] for r in table_rows(["Иван", "Ольга"])]
    path = write(tmp_path / "a.csv", rows, ["person", "x", "answer"], encoding="cp1251")
    assert "read as cp1252, which gives 'Èâàí'" in said(read_table(path))
    assert "dataset.encoding" in said(read_table(path))
    assert read_table(path, encoding="Windows-1251").source.users == ["Иван", "Ольга"]
    with pytest.raises(BadInputError, match="`cyrilic` is no encoding"):
        read_table(path, encoding="cyrilic")


@pytest.mark.parametrize("repeats", [10, 300])
def test_a_history_may_hold_nul_bytes_and_colour_codes(repeats, tmp_path):
    lines = b"ls\ncd\n\x1b[1mvi\n" * repeats
    (tmp_path / "ann").write_bytes(lines + b"\0\0\0ls\n" + lines)
    dataset = read(tmp_path)
    assert dataset.book.labels[1:] == ["\x1b[1mvi", "cd", "ls"]
    assert f"ann has 3 NUL byte(s), from line {3 * repeats + 1}" in said(dataset)


def test_colour_codes_in_windows_1252_are_text_and_a_pickle_is_not(frame, tmp_path):
    (path := tmp_path / "ann").write_text("ls\n\x1b[1mcafé\n" * 99, "cp1252")
    assert read(path).book.labels[1:] == ["\x1b[1mcafé", "ls"]
    frame.to_pickle(path)
    with pytest.raises(BadInputError, match=r"is not text .* Parquet"):
        read_table(path)


def test_several_rows_of_totals_are_left_out_but_not_a_user_called_sum(plain, tmp_path):
    totals = [[word, "99", "99", "", "", "tall"] for word in ("Sum", "Average:")]
    assert content(read_table(write(tmp_path / "a.csv", ROWS + totals))) == content(
        read_table(plain)
    )
    assert "Sum" in read_table(write(tmp_path / "a.csv", table_rows(["Ann", "Sum"]))).splits


def test_row_names_totals_and_spaces_as_separators(plain, tmp_path):
    named = write(tmp_path / "a.txt", [[n, *row] for n, row in enumerate(ROWS)], delimiter="\t")
    totals = write(tmp_path / "b.csv", [*ROWS, ["Total", "99", "99", "", "", "99"]])
    spaces = write(tmp_path / "c.txt", [[c or "NA" for c in row] for row in ROWS], delimiter=" ")
    for path in (named, totals, spaces):
        assert content(read_table(path)) == content(read_table(plain))
    assert "row name" in said(read_table(named))
    assert "line 62 holds totals" in said(read_table(totals))


def test_nested_values_are_columns_in_json_and_parquet(tmp_path):
    records = [{"person": "a", "v": [n % 7, {"w": n % 5}], "answer": n % 2} for n in range(30)]
    (tmp_path / "a.json").write_text(json.dumps(records))
    assert list(read_table(tmp_path / "a.json").book.types) == ["v.0", "v.1.w"]
    pd.DataFrame([r | {"v": r["v"][:1]} for r in records]).to_parquet(tmp_path / "a.parquet")
    assert list(read_table(tmp_path / "a.parquet").book.types) == ["v.0"]


def test_leafs_raw_text_and_tweets(tmp_path):
    text = "the miller and his daughter walk to town"
    role = {"raw": text, "x": [text[n : n + 9] for n in range(30)], "y": list(text[9:39])}
    tweets = {"x": [[str(n), "NO_QUERY", "ab"[n % 2]] for n in range(9)], "y": [0, 4, 0] * 3}
    for own, kind in ((role, "tokens"), (tweets, "table")):
        (tmp_path / "a.json").write_text(json.dumps({"user_data": {"a": own, "b": own}}))
        assert read(tmp_path).book.kind == kind


def test_sixteen_bit_images_share_the_scale_of_the_train_images(tmp_path):
    shades = np.random.default_rng(0).random((20, 4, 4))
    for name, values in (("narrow", 800 + 400 * shades), ("full", 65535 * shades)):
        for number, image in enumerate(values.astype(np.uint16)):
            (folder := tmp_path / name / "ann" / "ab"[number % 2]).mkdir(
                parents=True, exist_ok=True
            )
            Image.fromarray(image).save(folder / f"{number}.png")
    narrow, full = (read(tmp_path / name, image_size=4) for name in ("narrow", "full"))
    assert narrow.encode(np.arange(20)) == pytest.approx(full.encode(np.arange(20)), abs=0.03)
    tested = narrow.source.places.files[narrow.splits["ann"].held_out[0]]
    Image.fromarray(np.full((4, 4), 60000, np.uint16)).save(tested)
    assert read(tmp_path / "narrow", image_size=4).book == narrow.book


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
def test_a_very_large_photo_is_shrunk(kind, tmp_path):
    for label in "ab":
        Image.new("L", (400, 300), 255).save(stored := io.BytesIO(), kind)
        for number in range(3):
            (tmp_path / "ann" / label).mkdir(parents=True, exist_ok=True)
            (tmp_path / "ann" / label / f"{number}.jpg").write_bytes(stored.getvalue())
    with (
        patch.object(Image, "MAX_IMAGE_PIXELS", 1000),
        patch.object(pictures, "MAX_PIXELS_TO_CONVERT", 50_000),
    ):
        assert (read(tmp_path, image_size=4).encode(np.arange(6)) == 2).all()
