"""Reading a kernel's assembly."""

import re


def calls(code):
    """The names of the functions that it calls, or the registers that hold their addresses."""
    return set(re.findall(r"^\t(?:callq?|blr?)\t([^@\s]+)", code, re.MULTILINE))
