"""How many tokens a prompt and its reply may have."""

from qpack.format_spec.base.errors import bad_value, option, warn
from .sampling.options import is_count


def context_for(most: int, asked: int | None) -> int:
    """The context of a model that allows `most` tokens."""
    if asked is None:
        return most
    if not is_count(asked) or asked < 2:
        raise bad_value("context", asked, "a whole number from 2")
    if asked > most:
        warn(f"{option('context', asked)} is more than the model has, so the context is {most:,}")
    return min(int(asked), most)
