"""Helpers that the ONNX and MXNet readers share, for naming values, checking limits and wording errors."""

import math
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from voxelith import ir
from voxelith.errors import ModelError, ModelShapeError, OutOfMemoryError, ShapeError, VoxelithError
from voxelith.functional.values import Value
from voxelith.ir.graph import check_node_count
from voxelith.shapes import format_shape
from voxelith.shapes.limits import LONGEST_AXIS, MOST_ELEMENTS


@contextmanager
def blaming(culprit: str) -> Iterator[None]:
    """Turn an error in the block into a ModelError whose message begins with `culprit`.

    That includes Python's own errors, such as a KeyError, since a well-formed file can hold anything.
    """
    try:
        yield
    except ModelError as error:
        error.args = (f"{culprit}: {error}",)
        raise
    except VoxelithError as error:
        raise (ModelShapeError if isinstance(error, ShapeError) else ModelError)(f"{culprit}: {error}") from error
    except (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise ModelError(f"{culprit}: it is damaged ({error}).") from error
    except MemoryError as error:
        raise ModelError(f"{culprit}: there is not enough memory to read it.") from error


def read_bytes(path: Path, most: float = math.inf) -> bytes:
    """Return the contents of a model file, which may have at most `most` bytes."""
    try:
        if path.exists() and not (path.is_file() or path.is_dir()):  # A device or a pipe may never end.
            raise OSError(0, "It is not a regular file")
        if (size := path.stat().st_size) > most:
            raise OSError(0, f"It has {size:,} bytes, and the limit is {most:,}")
        return path.read_bytes()
    except MemoryError as error:
        raise OutOfMemoryError(f"There is not enough memory to read the model {str(path)!r}.") from error
    except OSError as error:
        raise ModelError(f"Cannot read the model {str(path)!r}: {error.strerror}.") from error
    except ValueError as error:  # A name with a null character.
        raise ModelError(f"Cannot read the model {str(path)!r}: {error}.") from error


def check_operators(used: Collection[str], known: Collection[str]) -> None:
    """Refuse a model with too many nodes or with unknown operators. `used` has the operator of each node."""
    check_node_count(len(used))
    if lacking := sorted(set(used).difference(known)):
        raise ModelError(f"it uses operators that Voxelith lacks: {', '.join(lacking)}.")


def name_result(y: Value, name: str, layer: str | None = None) -> None:
    """Name a converter's result, and its node after `layer`. A value that was only passed on keeps its name."""
    if y.name is None and (node := y._value.node):
        y.named(name)
        node.name = node.name or layer


def checked_graph(outputs: Iterable[Value], inputs: Iterable[Value]) -> ir.Graph:
    """Build the graph, and refuse it if it has too many nodes or a tensor beyond the limits on size."""
    graph = ir.Graph([y._value for y in outputs], [x._value for x in inputs])
    check_node_count(len(graph.nodes))
    for value, known in ir.infer_types(graph, {}).items():
        sizes = [size for size in known.shape or () if isinstance(size, int) and size]
        if math.prod(sizes) > MOST_ELEMENTS or (value.node is None and max(sizes, default=0) > LONGEST_AXIS):
            raise ModelError(
                f"{graph.names[value]!r} has the shape {format_shape(known.shape)}, "
                "and the limits are 2^48 on an axis and 2^56 elements."
            )
    return graph
