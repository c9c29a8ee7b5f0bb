"""Replace a method on one module, without changing its class."""

import weakref
from collections.abc import Callable
from typing import Concatenate, Generic, ParamSpec, TypeVar, cast

from torch import nn

_Module = TypeVar("_Module", bound=nn.Module)
_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


class Override(Generic[_Module, _Arguments, _Result]):
    """Like a bound method, but with a weak reference, so dropping the module frees it at once."""

    def __init__(
        self, module: _Module, function: Callable[Concatenate[_Module, _Arguments], _Result]
    ) -> None:
        self._module = weakref.ref(module)
        self._function = function

    def __call__(self, *args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        module = cast("_Module", self._module())
        return self._function(module, *args, **kwargs)

    def __deepcopy__(self, copies: dict[int, _Module]) -> "Override[_Module, _Arguments, _Result]":
        module = cast("_Module", self._module())
        return Override(copies.get(id(module), module), self._function)


def override(
    module: _Module, name: str, function: Callable[Concatenate[_Module, _Arguments], object]
) -> None:
    """Make `function` the method `name` of this module alone."""
    setattr(module, name, Override(module, function))
