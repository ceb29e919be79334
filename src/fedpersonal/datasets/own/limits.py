"""The most that is read of someone's own data. Each is far above real use."""

from fedpersonal.errors import BadInputError

BYTES = 2**31
FILES = 500_000
COLUMNS = 2_000
CLASSES = 1_000
DISTINCT_TOKENS = 500_000


def check(count: int, limit: int, what: str, remedy: str) -> None:
    if count > limit:
        raise BadInputError(f"{what} is {count:,}, over the limit of {limit:,}; {remedy}")
