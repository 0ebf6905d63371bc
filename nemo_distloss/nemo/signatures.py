"""NeMo's configs and command line read a constructor's signature, so an option that is passed on must show there."""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

_Init = TypeVar("_Init", bound=Callable[..., None])


def with_options_of(kind: type[Any], *left_out: str) -> Callable[[_Init], _Init]:
    """Show the options of ``kind`` in place of ``**options``."""

    def decorate(init: _Init) -> _Init:
        *named, _ = inspect.signature(init).parameters.values()
        taken = {*left_out, *(parameter.name for parameter in named)}
        options = [each for name, each in inspect.signature(kind.__init__).parameters.items() if name not in taken]
        vars(init)["__signature__"] = inspect.Signature(
            named + [each.replace(kind=each.KEYWORD_ONLY) for each in options]
        )
        return init

    return decorate
