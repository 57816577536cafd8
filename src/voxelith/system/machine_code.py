"""What a system asks of generated code: its object format, and how a kernel's stack may grow."""

# A stack on Windows grows only a page at a time. So a function with a larger frame first calls this one, which touches
# in turn the pages of the rax bytes below the stack pointer, and may change only r10 and r11. Windows has its own, but
# llvmlite's memory manager ends the process when it links a call out of an object.
_STACK_PROBE = """
    .text
__chkstk:
    movq %rsp, %r10
    movq %rax, %r11
1:  subq $4096, %r10
    testb %al, (%r10)
    subq $4096, %r11
    jg 1b
    retq
"""


def loadable_triple(process_triple: str) -> str:
    """Return LLVM's name for the machine and the object format in which this process's kernels are made.

    On Windows that is ELF, with Windows' calling convention, since llvmlite does not support loading COFF on x86-64.
    """
    return f"{process_triple}-elf" if _is_x86_windows(process_triple) else process_triple


def support_code(triple: str) -> str:
    """Return the IR of the functions that LLVM may make a kernel call on this system."""
    lines = _STACK_PROBE.splitlines() if _is_x86_windows(triple) else ()
    return "".join(f'module asm "{line}"\n' for line in lines)


def _is_x86_windows(triple: str) -> bool:
    return triple.startswith("x86_64") and "windows" in triple
