"""What threads need to work together: atomic operations on 64-bit words, a pause, and calls through an address.

Every operation is sequentially consistent, so all threads see them in one order.
"""

from voxelith.backends.cpu.builder.emitter import Register
from voxelith.backends.cpu.builder.pointers import Builder, Pointer
from voxelith.backends.cpu.builder.scalars import Condition, Index, Int
from voxelith.shapes.dtypes import INT64


def atomic_load(word: Pointer) -> Int:
    return word.k.emit(Int, "i64", f"load atomic i64, {word} seq_cst, align 8")


def atomic_add(word: Pointer, amount: Index) -> Int:
    """Add to the word, and return what it held before."""
    return word.k.emit(Int, "i64", f"atomicrmw add {word}, {word.k.index(amount)} seq_cst")


def atomic_swap(word: Pointer, value: Index) -> Int:
    """Store the value in the word, and return what it held before."""
    return word.k.emit(Int, "i64", f"atomicrmw xchg {word}, {word.k.index(value)} seq_cst")


def compare_and_swap(word: Pointer, expected: Int, value: Int) -> Condition:
    """Store the value if the word holds what is expected, and return whether it did."""
    pair = word.k.emit(Register, "{i64, i1}", f"cmpxchg {word}, {expected}, {value} seq_cst seq_cst")
    return word.k.emit(Condition, "i1", f"extractvalue {pair}, 1")


def pause(k: Builder) -> None:
    """Tell the core that this thread is spinning, which frees its resources for a sibling thread."""
    if k.target.architecture == "aarch64":
        k.call("aarch64.isb", Register(k, "i32", "15"))  # Most Arm cores ignore `yield`; an ISB takes a moment.
    else:
        k.call("x86.sse2.pause")


def as_pointer(address: Int) -> Pointer:
    """Return a pointer to the 64-bit words at an address."""
    assert isinstance(address.k, Builder)
    return Pointer(address.k, "ptr", address.k.assign(f"inttoptr {address} to ptr"), INT64, INT64)


def call_address(function: Int, *arguments: Register) -> None:
    """Call the C function at an address, and ignore what it returns."""
    function.k.write(f"call void {as_pointer(function).name}({', '.join(map(str, arguments))})")
