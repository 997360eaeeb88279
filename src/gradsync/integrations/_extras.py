"""The error for a framework that is not installed."""

import contextlib
from collections.abc import Iterator

from gradsync._errors import UsageError


class MissingExtraError(UsageError, ImportError):
    """An `ImportError` too, so that a script can treat an integration as optional."""


@contextlib.contextmanager
def needing_extra(extra: str) -> Iterator[None]:
    """Wrap the imports of the integration that is named after `extra`."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f"gradsync.integrations.{extra} needs {error.name}, which is not installed. "
            f'Install it with `pip install "gradsync[{extra}]"`.'
        ) from error
