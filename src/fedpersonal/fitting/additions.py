"""Which of a file's rows `adapt` learns from, and storing them.

Rows are stored before any model is made from them, so the same command goes on after a kill.
"""

import json
import re
from collections.abc import Collection

import numpy as np
import pyarrow as pa

from fedpersonal import records
from fedpersonal.config.own import OwnSettings
from fedpersonal.datasets.own.dataset import OwnDataset
from fedpersonal.datasets.own.source import Source
from fedpersonal.datasets.own.splits import Split
from fedpersonal.datasets.own.table import key
from fedpersonal.datasets.own.table_source import TableSource
from fedpersonal.datasets.users import random_for
from fedpersonal.errors import BadInputError
from fedpersonal.fitting.adaptation import adapt_users
from fedpersonal.fitting.fitted import Fitted
from fedpersonal.fitting.overlap import stored_already
from fedpersonal.fitting.stored_rows import (
    StoredRows,
    StoredSource,
    encoded_rows,
    identities,
    usable_rows,
    with_cells,
)
from fedpersonal.schema import Role
from fedpersonal.terminal_text import harmless, some

# The column of users, since a folder's files have none.
CARRIED_USER = "(user)"


def add_rows(fitted: Fitted, source: Source, settings: OwnSettings, append: bool) -> dict[str, str]:
    """Returns the method of each user whose model was made. The caller holds the folder's lock."""
    rows_of_fit = fitted.folder / records.ROWS_OF_FIT
    fitted.require(*(file for file in fitted.damaged if append or file != rows_of_fit))
    if not append:
        source.history = None  # a user who is adapted again starts anew
    by_user = _rows_by_user(fitted, source, settings, append)
    splits = {user: Split(Role.UNSEEN, own, own[:0], own[:0]) for user, own in by_user.items()}
    dataset, stored = OwnDataset(source, splits, settings, fitted.book), StoredRows(fitted.folder)
    rows = pa.concat_tables(encoded_rows(dataset, places := np.concatenate([*by_user.values()])))
    if isinstance(source, TableSource):
        rows = with_cells(rows, source.cells(fitted.book, str(fitted.settings.label), places))
    if append:
        rows = _not_yet_stored(rows, fitted, by_user)
    if len(rows):
        stored.add(rows, replacing=() if append else by_user)
    fitted.add_to_history(source, by_user, replace=not append)
    return make_models(fitted, by_user)


def make_models(fitted: Fitted, users: Collection[str]) -> dict[str, str]:
    """From all of their stored rows, for those to whom any were added."""
    added = StoredRows(fitted.folder).counts(of_fit=False)
    users = [user for user in users if user in added]
    return adapt_users(fitted, stored_dataset(fitted, users)) if users else {}


def stored_dataset(fitted: Fitted, users: Collection[str]) -> OwnDataset:
    """In which all of these users' stored rows are train rows."""
    stored, book = StoredRows(fitted.folder), fitted.book
    rows = stored.of_users(users, of_fit=any(user in fitted.users for user in users))
    source = StoredSource(rows.sort_by("time"))  # which is stable, and NaN without --time
    by_user = dict(zip(source.users, source.rows_by_user(np.arange(len(source))), strict=True))
    # The last rows validate, and some models favour them. Those of 207e003 were given a shuffle.
    in_order, splits = (book.kind == "tokens" or bool(book.time)) and book.format > 1, {}
    for user in users:
        own = by_user[user] if in_order else random_for(0, "adapt", user).permutation(by_user[user])
        splits[user] = Split(Role.UNSEEN, own, own[:0], own[:0])
    return OwnDataset(source, splits, fitted.settings, book)


def carry_over(old: Fitted, new: Fitted) -> None:
    """Adapts the new fit to the users whom only `adapt` gave to the old one."""
    cells = StoredRows(old.folder).cells()
    cells = cells[~cells.index.isin([*old.users, *new.users])]
    if not len(cells) or key(old.settings.user or "") != key(new.settings.user or ""):
        return
    how = [f"dataset.user={json.dumps(CARRIED_USER)}", "dataset.decimal=point"]
    made = add_rows(new, *new.read(cells.rename_axis(CARRIED_USER), how), append=False)
    print(harmless(f"Adapted the new fit to the users whom `adapt` had added: {some(list(made))}"))


def _not_yet_stored(rows: pa.Table, fitted: Fitted, users: Collection[str]) -> pa.Table:
    stored, book = StoredRows(fitted.folder), fitted.book
    added, of_fit = stored.counts(of_fit=False), [user for user in users if user in fitted.users]
    if of_fit and not (fitted.folder / records.ROWS_OF_FIT).exists():
        raise BadInputError(
            f"{fitted.folder} was made by an earlier fedpersonal, and has no rows of "
            f"{some(of_fit)} to add to; run `fedpersonal fit DATA --update` with it as --out, "
            "and with the old and new rows as DATA"
        )
    if lost := [u for u in users if u not in added and u not in fitted.users and fitted.knows(u)]:
        raise BadInputError(
            f"{fitted.folder} has no rows of {some(lost)} to add to; "
            "run `fedpersonal adapt` without --append, on all of their rows"
        )
    known = [user for user in users if user in added or user in fitted.users]
    repeated = np.zeros(len(rows), bool)
    if known:
        earlier = identities(stored.of_users(known, bool(of_fit)), book)
        repeated = stored_already(identities(rows, book), earlier, book.kind == "tokens")
    new = rows.filter(~repeated)
    noun = "token" if book.kind == "tokens" else "row"
    print(f"Added {len(new):,} {noun}(s) of {len(new['user'].unique()):,} user(s)")
    if repeated.any():
        print(f"Left out {repeated.sum():,} {noun}(s) that the fit has already")
    return new


def _rows_by_user(
    fitted: Fitted, source: Source, settings: OwnSettings, append: bool
) -> dict[str, np.ndarray]:
    if not source.labelled.any():
        column = f" in a column `{settings.label}`" * bool(settings.label)
        raise BadInputError(f"{settings.path}: no row has a label{column}, and `adapt` needs some")
    if not source.names_users:
        raise BadInputError(f"{settings.path} has no column `{settings.user}` to name its users")
    old, usable = fitted.users, usable_rows(source, fitted.book)
    whole = source.labelled & np.array(list(map(bool, source.users)))[source.owner]
    if fitted.book.kind != "tokens" and not whole.all():
        print(f"Left out {(~whole).sum():,} row(s) without a user or a label")
    if names := [source.label_names[code] for code in np.unique(source.label[whole & ~usable])]:
        count = (whole & ~usable).sum()
        print(f"Left out {count:,} row(s) with labels new to the fit: {some(names)}")
    if known := [user for user in source.users if user in old and not append]:
        print(f"Left as they are, because they were in the fit: {some(known)} (see --append)")
    # A program that met a gap among whole numbers wrote them all as 302.0.
    twins = {user for user in source.users if re.sub(r"(?<=\d)[.,]0+$", "", user) in old} - {*old}
    if twins:
        print(f"Left out, because they look like users of the fit with .0: {some(sorted(twins))}")
    left_out, by_user = twins.union(known), source.rows_by_user(np.nonzero(usable)[0])
    found = {
        user: rows
        for user, rows in zip(source.users, by_user, strict=True)
        if user not in left_out and len(rows)
    }
    if not found:
        who = "user" if append else "new user"
        raise BadInputError(f"{settings.path} has no {who} with a row that can be learned from")
    return found
