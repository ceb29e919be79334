"""Users' text as it is shown in a terminal."""

import re
from collections.abc import Sequence

MAX_NAMED, MAX_NAME_LENGTH = 8, 40
# Control characters but the line feed and the tab, and those that turn the text around.
_CONTROL = re.compile(r"[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def harmless(text: str) -> str:
    """With what a terminal would obey spelt out, as `\\x1b`."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)


def some(names: Sequence[str], limit: int = MAX_NAMED) -> str:
    shown = (name if name.isprintable() else repr(name) for name in names[:limit])
    more = f" and {len(names) - limit:,} more" if len(names) > limit else ""
    return ", ".join(name[:MAX_NAME_LENGTH] for name in shown) + more


def with_quotes(message: str) -> str:
    """Our messages mark names with backticks, which mean nothing to a report's readers."""
    return re.sub(r"`([^`\n]*)`", r"“\1”", message)
