"""`InputError`, and helpers that format error messages."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from errno import EDQUOT, EFBIG, ENOSPC
from os import PathLike, fspath

NO_SPACE_ERRNOS = (ENOSPC, EDQUOT, EFBIG)  # a full disk, a quota, and `ulimit -f`


class InputError(ValueError):
    """Invalid user input. The message is complete without a traceback."""


def format_unknown_choice(kind: str, value: object, choices: Iterable[str]) -> str:
    """Return the message for an invalid `value` of `kind`, with the closest match among `choices`."""
    choices = sorted(choices)
    by_lower_case = {choice.lower(): choice for choice in choices}
    nearest = difflib.get_close_matches(str(value).lower(), by_lower_case, n=1)
    hint = f'did you mean "{by_lower_case[nearest[0]]}"? Choose' if nearest else "choose"
    return f'unknown {kind} "{value}"; {hint} from {", ".join(choices)}'


@contextmanager
def name_file_in_write_errors(path: PathLike[str]) -> Iterator[None]:
    """Add `path` to an OSError of NO_SPACE_ERRNOS. `write` and `close`, unlike `open`, raise it with no file name."""
    try:
        yield
    except OSError as error:
        if error.errno in NO_SPACE_ERRNOS and error.filename is None:
            error.filename = fspath(path)
        elif error.errno is None and " requested and " in str(error):  # `numpy.save` reports only the counts
            raise OSError(ENOSPC, "No space left, or the file size limit was reached", fspath(path)) from error
        raise


def summarize_error(error: Exception) -> str:
    """Return the error's type and the start of its message, on one line."""
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:200]}"
