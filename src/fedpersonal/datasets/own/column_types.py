"""What a column is, as far as its name and its statistics tell."""

import re

import numpy as np
import pandas as pd

from fedpersonal.config.own import ColumnType, TaskName
from fedpersonal.datasets.own.numbers import SIGNS, are_numbers
from fedpersonal.datasets.own.statistics import MIN_WORDS_OF_PHRASE, Statistics

# Above this share of numbers or dates, the other cells of a column are taken for mistakes.
MOSTLY = 0.9
# So they are beside this many distinct numbers, if those are most of the distinct cells.
MIN_VARIED_NUMBERS = 10
# Fewer rows or values than this show no pattern.
MIN_TO_TELL = 12
# With a smaller share of leading zeros, they are slips of typing.
MIN_PADDED_SHARE = 0.01
MAX_CATEGORIES = 100
# With sparse inputs, a column with more values than the first is given as ids, up to the second.
MAX_ONE_HOT, MAX_IDS = 30, 2**18
# Chat is mostly of a word or two, and names of places or products seldom have more.
MIN_SHARE_OF_PHRASES = 0.15
# Whole numbers with more values than this are a quantity, unless they count from 0 or 1.
MAX_NUMBERED_CLASSES = 20
MAX_RATING_RANGE = 10
# Fewer numbers than this do not show by their counts whether they are ids.
MIN_IDS_TO_TELL = 50

_THINGS = "item|movie|film|book|song|product|article|store|shop|user|customer|patient"
# Alone, these also name quantities, as `school` does the years of it.
_OTHER_THINGS = "school|track|question|problem|skill|game|video|venue|hotel|teacher|subject"
_ID_NAME = re.compile(
    rf"id .*|(.* )?(id|[gu]uid|sku|isbn|zip|zipcode|postcode)|.* (key|code)"
    rf"|{_THINGS}|({_THINGS}|{_OTHER_THINGS}) ?(id|idx|no|nr|number)"
)
_QUANTITY_NAME = re.compile(r"\b(of|per|n|num|count|total|len|length|score)\b(?! id$)")
_ROW_NAME = re.compile(
    r"(unique|row|record|sample|example|line)? ?(id|no|nr|number|names?|index|idx)?"
    r"|(unnamed|column|level) \d+"
)
_TIME_NAME = re.compile(r"(.* )?(day|week|month|year|visit|wave|session|period)s?( .*)?")
_WITH_UNIT = r"^[-+]?\d[\d.,]* ?((?:[a-zA-Z]|°|µ)[a-zA-Z/²³]{0,5})$"


def _words(name: str) -> str:
    """`movie id` of `movieId`, `MOVIE_ID` and `Movie-ID`."""
    return " ".join(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name))).lower()


def are_mostly_numbers(texts: Statistics) -> bool:
    if texts.share("numbers") >= MOSTLY:
        return True
    distinct = texts.counts.index.to_series()
    return bool(are_numbers(distinct).sum() >= max(MIN_VARIED_NUMBERS, (distinct != "").sum() / 2))


def are_codes(texts: Statistics) -> bool:
    """Such as postcodes, which are no quantities."""
    padded = texts.sums["padded"] > 1 and texts.share("padded") >= MIN_PADDED_SHARE
    return padded and texts.share("digits") == 1


def unit_of(texts: Statistics, min_values: int = MAX_NUMBERED_CLASSES + 1) -> str:
    """The commonest sign beside the numbers, or the word after all of many, or ""."""
    if signs := [sign for sign in SIGNS if texts.sums.get(sign)]:
        return max(signs, key=texts.sums.__getitem__)
    if texts.sums["numbers"] or len(texts.counts) < min_values:
        return ""
    distinct = texts.counts.index.drop("", errors="ignore").to_series()
    if not distinct.str.match(_WITH_UNIT).all():
        return ""
    units = distinct.str.replace(_WITH_UNIT, r"\1", regex=True).unique()
    return str(units[0]) if len(units) == 1 else ""


def type_of_texts(name: str, texts: Statistics) -> ColumnType:
    """Numbers may yet prove to be ids, or to count the rows."""
    if are_mostly_numbers(texts) or unit_of(texts) not in SIGNS:
        return "ids" if are_codes(texts) else "numbers"
    if texts.share("dates") >= MOSTLY:
        return "dates"
    many = texts.distinct > min(MAX_CATEGORIES, max(MAX_ONE_HOT, texts.sums["filled"] / 4))
    wordy = texts.share("spaces") + 1 >= MIN_WORDS_OF_PHRASE
    wordy |= texts.share("phrases") >= MIN_SHARE_OF_PHRASES
    if wordy and (many or are_all_different(texts)):
        return "text"
    return "ids" if are_all_different(texts) or is_id_name(name) else "categories"


def is_id_name(name: str) -> bool:
    words = _words(name)
    return bool(_ID_NAME.fullmatch(words)) and not _QUANTITY_NAME.search(words)


def are_ids(name: str, numbers: Statistics, texts: Statistics) -> bool:
    """Of a column that is mostly numbers. An `85123A` among ids is no mistake."""
    if texts.share("numbers") < 1:
        return is_id_name(name)
    if numbers.share("whole") < 1 or len(numbers.counts) <= 2:
        return False
    return is_id_name(name) or _number_items(numbers)


def _number_items(numbers: Statistics) -> bool:
    """Items are numbered from 0 or 1, and one may be far more popular than the next.

    Neighbouring quantities are about equally common, unless people round them to fives.
    """
    counts = numbers.counts.sort_index()
    values = counts.index.to_numpy()
    if len(counts) < MIN_IDS_TO_TELL or counts.mean() < 4 or numbers.share("distinct") < 0.5:
        return False
    numbered = 0 <= values[0] < 5 and values[-1] < 3 * len(values)
    uneven = counts.var() > 2 * counts.mean()  # twice what chance would give
    rounded = counts[values % 5 == 0].sum() > counts.sum() / 3
    if not numbered or not uneven or rounded:
        return False
    sizes = pd.Series(np.log(counts.to_numpy()))
    trend = abs(sizes.corr(pd.Series(values)))
    return bool(max(sizes.autocorr(1), sizes.autocorr(2), trend) < 0.25)


def are_all_different(column: Statistics) -> bool:
    filled = column.sums["filled"]
    return filled >= MIN_TO_TELL and column.distinct >= MOSTLY * filled


def counts_rows(name: str, numbers: Statistics, table_rows: int) -> bool:
    """Whether the numbers only name the rows. Days or visits that count up in a user do not.

    Rows that were recorded together often share their label, so a counter gives it away.
    """
    words = _words(name)
    if numbers.share("whole") < 1 or numbers.sums["filled"] < MIN_TO_TELL:
        return False
    named = bool(words and _ROW_NAME.fullmatch(words))
    if not are_all_different(numbers):
        # A counter may start again for each user. The items that a user chose leave gaps.
        without_gaps = MOSTLY * numbers.sums["span"] <= table_rows
        return named and without_gaps and numbers.share("distinct") >= MOSTLY
    if named or _TIME_NAME.fullmatch(words):
        return named
    without_gaps = MOSTLY * np.ptp(numbers.counts.index) <= table_rows
    return numbers.share("rises") == 1 or (without_gaps and numbers.share("distinct") == 1)


def task_of(labels: Statistics) -> TaskName:
    """Of a label that holds numbers."""
    distinct = np.sort(labels.counts.index)
    if len(distinct) <= 2:
        return "classification"
    numbered = distinct[0] in (0, 1) and (np.diff(distinct) == 1).all()
    few = numbered or len(distinct) <= MAX_NUMBERED_CLASSES
    if not (few and labels.share("whole") == 1 and labels.sums["filled"] >= 2 * len(distinct)):
        return "regression"
    return "ordinal" if np.ptp(distinct) <= MAX_RATING_RANGE else "classification"
