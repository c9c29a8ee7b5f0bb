"""The error of a model that has loaded, and then has no memory to run in."""

from collections.abc import Iterator
from contextlib import contextmanager

from qpack.format_spec.base.errors import DeviceError, printable


class NoMemoryError(DeviceError):
    """The arguments are advice on how to need less, and the allocator's own words."""

    def __str__(self) -> str:
        advice, cause = self.args
        return printable(
            f"not enough memory for the KV cache and the activations; {advice} or take a smaller "
            f"model. {cause}"
        )


@contextmanager
def explaining_memory_errors(advice: str = "shorten the text") -> Iterator[None]:
    """An outer `advice` replaces an inner one."""
    try:
        yield
    except NoMemoryError as error:
        raise NoMemoryError(advice, error.args[1]) from None
    except MemoryError as error:
        raise NoMemoryError(advice, str(error)) from None
