"""Replace a method on one model instance, without changing its class."""

import weakref
from collections.abc import Callable
from typing import Any


class Override:
    """Like a bound method, but with a weak reference, so dropping the model frees it at once."""

    def __init__(self, model: Any, function: Callable[..., Any]) -> None:
        self._model, self._function = weakref.ref(model), function

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(self._model(), *args, **kwargs)

    def __deepcopy__(self, copies: dict[int, Any]) -> "Override":
        return Override(copies.get(id(self._model()), self._model()), self._function)
