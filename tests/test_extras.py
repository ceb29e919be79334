import pytest

from fedpersonal import BadInputError
from fedpersonal.extras import import_extra


def test_a_missing_extra_is_named_with_its_remedy():
    with pytest.raises(BadInputError, match=r"^--x needs an extra: .*'fedpersonal\[y\]'$"):
        import_extra("no_such_module", "y", "--x")
