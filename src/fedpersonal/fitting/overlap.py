"""Which rows of a file are stored already, because it was given before or has grown since.

Both frames have a `user`, a `key` and a `time` or NaN for each row, in order. The stored one has a
`batch` too, for the file that the row came in.
"""

import numpy as np
import pandas as pd

# With at most this share of copies among a user's rows, an equal row is the same row. With more
# than COMMON, even a whole batch may turn up by chance, and only its order tells.
RARE, COMMON = 0.02, 0.5
# So many rows do not match by chance.
MIN_RUN = 32
# A file repeats a batch if it has this share of it. The rest may have been corrected.
MIN_SHARE = 0.9


def stored_already(new: pd.DataFrame, stored: pd.DataFrame, tokens: bool) -> np.ndarray:
    copies = max(own.duplicated(["user", "key"]).mean() for own in (new, stored))
    if not tokens:
        equal = _among(new, stored)
        # A file that has stored rows from before a user's latest time goes back over old ground.
        goes_back = (new.time < new.user.map(stored.groupby("user").time.max()))[equal].any()
        if goes_back or (copies <= RARE and (len(stored) >= MIN_RUN or _all_differ(new, stored))):
            return equal
    found = np.zeros(len(new), bool)
    for _, whole in stored.groupby("batch"):
        left = new[~found]
        batch = whole[whole.user.isin(left.user)]
        any_order = not tokens and copies <= COMMON and len(batch) >= MIN_RUN
        same = _among(left, batch) if any_order else _starts_with(left, batch)
        same = same & (same.sum() >= MIN_SHARE * len(batch))
        found[~found] = same | _runs(left, batch) if tokens else same
    return found


def _all_differ(*frames: pd.DataFrame) -> bool:
    return not any(own.key.duplicated().any() for own in frames)


def _among(new: pd.DataFrame, stored: pd.DataFrame) -> np.ndarray:
    """Of three equal rows, only two are if two are stored."""
    return _matched(new, stored, ["user", "key"])


def _starts_with(new: pd.DataFrame, batch: pd.DataFrame) -> np.ndarray:
    """The first rows of each user whose rows begin with all of its rows in the batch."""
    same = _matched(new, batch, ["user"])
    matches = pd.Series(same, new.index).groupby(new.user).transform("sum")
    return np.asarray(same & (matches == new.user.map(batch.user.value_counts())))


def _matched(new: pd.DataFrame, stored: pd.DataFrame, counted_by: list[str]) -> np.ndarray:
    ours, theirs = (
        pd.MultiIndex.from_arrays([own.user, own.key, own.groupby(counted_by).cumcount()])
        for own in (new, stored)
    )
    return ours.isin(theirs)


def _runs(new: pd.DataFrame, batch: pd.DataFrame) -> np.ndarray:
    """A shell drops its oldest lines, so a history may start anywhere within the stored one."""
    found, places = np.zeros(len(new), bool), new.groupby("user").indices
    for user, own in batch.groupby("user"):
        ours, theirs = new.key.to_numpy()[places[user]], own.key.to_numpy()
        starts = np.arange(len(theirs) - MIN_RUN + 1 if len(ours) >= MIN_RUN else 0)
        for ahead, key in enumerate(ours[:MIN_RUN]):
            starts = starts[theirs[starts + ahead] == key]
        for start in starts.tolist():
            length = min(len(theirs) - start, len(ours))
            if np.array_equal(theirs[start : start + length], ours[:length]):
                found[places[user][:length]] = True
                break
    return found
