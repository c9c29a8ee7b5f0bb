"""Replace a method on one model, whose class is not qpack's."""

import weakref
from collections.abc import Callable
from typing import Any


class Override:
    """Unlike a bound method, it makes no cycle, so dropping the model frees its weights at once."""

    def __init__(self, model: Any, function: Callable[..., Any]) -> None:
        self._model, self._function = weakref.ref(model), function

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(self._model(), *args, **kwargs)

    def __deepcopy__(self, copies: dict[int, Any]) -> "Override":
        return Override(copies.get(id(self._model()), self._model()), self._function)
