"""Convolutional networks on volumes, on generated CPU and GPU kernels.

A name is imported when it is first used, so that a program starts with only the parts that it needs. `__init__.pyi`
lists the names, and the module that each comes from.
"""

import ast
from importlib import import_module
from importlib.util import find_spec

import_module(f"{__name__}.system.forking")  # It lets a child that is forked during a later import start that over.

_HOMES = {
    alias.name: statement.module
    for statement in ast.parse(
        __loader__.get_data(__file__.rpartition(".")[0] + ".pyi")
    ).body  # It may be in a zip file.
    if isinstance(statement, ast.ImportFrom)
    for alias in statement.names
}
__all__ = sorted(_HOMES.keys() - {"__version__"})


def __getattr__(name: str) -> object:
    if (home := _HOMES.get(name, __name__)) != __name__:
        globals()[name] = value = getattr(import_module(str(home)), name)
        return value
    # The PyTorch bridge needs an extra, so it is imported only by name.
    if name.isidentifier() and name != "torch" and not name.startswith("_") and find_spec(f"{__name__}.{name}"):
        return import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES})
