"""What the readers share: naming values, and wording what goes wrong."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from voxelith import ir
from voxelith.errors import ModelError, ModelShapeError, ShapeError, VoxelithError
from voxelith.operators.values import Value


@contextmanager
def blaming(culprit: str) -> Iterator[None]:
    """Whatever goes wrong is a ModelError that begins with `culprit`. A well-formed file can hold anything."""
    try:
        yield
    except ModelError as error:
        error.args = (f"{culprit}: {error}",)
        raise
    except VoxelithError as error:
        raise (ModelShapeError if isinstance(error, ShapeError) else ModelError)(f"{culprit}: {error}") from error
    except (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise ModelError(f"{culprit}: it is damaged ({error}).") from error


def read_bytes(path: Path) -> bytes:
    try:
        if path.exists() and not (path.is_file() or path.is_dir()):  # A device or a pipe may never end.
            raise OSError(0, "It is not a regular file")
        return path.read_bytes()
    except OSError as error:
        raise ModelError(f"Cannot read the model {str(path)!r}: {error.strerror}.") from error
    except ValueError as error:  # A name with a null character.
        raise ModelError(f"Cannot read the model {str(path)!r}: {error}.") from error


def check_operators(used: Iterable[str], known: Collection[str]) -> None:
    if lacking := sorted(set(used).difference(known)):
        raise ModelError(f"it uses operators that Voxelith lacks: {', '.join(lacking)}.")


def name_result(y: Value, name: str, layer: str | None = None) -> None:
    """A value that only passed through keeps the name that it has."""
    if y.name is None and (node := y._value.node):
        y.named(name)
        node.name = node.name or layer


def checked_graph(outputs: Iterable[Value], inputs: Iterable[Value]) -> ir.Graph:
    graph = ir.Graph([y._value for y in outputs], [x._value for x in inputs])
    ir.infer_types(graph, {})
    return graph
