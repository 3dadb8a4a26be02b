"""The error that a user can mend, and how commands report it."""

import contextlib
import sys
from collections.abc import Iterator


class InputError(ValueError):
    """A mistake in the flags, the data, the model or a reward function."""


@contextlib.contextmanager
def exit_on_input_error() -> Iterator[None]:
    """Turns an `InputError` into its message and exit status 2, without a traceback."""
    try:
        yield
    except InputError as error:
        print(f"error: {error}", file=sys.stderr)
        raise SystemExit(2) from None
