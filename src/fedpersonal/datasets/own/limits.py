"""The most that is read of someone's own data. Each is far above real use."""

from fedpersonal.errors import BadInputError

MAX_BYTES = 2**31
MAX_FILES = 500_000
MAX_COLUMNS = 2_000
# Of a Parquet file or a sheet, whose size on disk says little.
MAX_CELLS = 200_000_000
MAX_CLASSES = 1_000
MAX_DISTINCT_TOKENS = 500_000
# Of an image as it is decoded. A JPEG is decoded at as little as an eighth of its width.
MAX_PIXELS = 2**28


def check(count: int, limit: int, what: str, remedy: str) -> None:
    if count > limit:
        raise BadInputError(f"{what} is {count:,}, over the limit of {limit:,}; {remedy}")


def check_columns(count: int, where: object) -> None:
    check(count, MAX_COLUMNS, f"{where}: the number of columns", "leave some out")
