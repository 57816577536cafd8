"""Maps the names that a file gives its axes to the letters t, c, z, y and x."""

from collections.abc import Iterable

USUAL_NAMES = ("z", "y", "x")  # of the spatial axes of an array that names none
_LETTERS = {
    name: letter
    for letter, names in {
        "t": "t time",
        "c": "c c^ ch channel channels",
        "z": "z depth",
        "y": "y height row",
        "x": "x width col column",
    }.items()
    for name in names.split()
}


def named_axes(names: Iterable[object] | None) -> str | None:
    """Return a letter for each name, or None if no name is a known one or two mean the same.

    The last of the axes with other names stand in for the spatial axes that are not named. Any further ones are ?.
    """
    letters = [_LETTERS.get(str(name).strip().lower(), "?") for name in names or ()]
    known = [letter for letter in letters if letter != "?"]
    if not known or len(set(known)) < len(known):
        return None
    unknown = [axis for axis, letter in enumerate(letters) if letter == "?"]
    missing = [letter for letter in USUAL_NAMES if letter not in known]
    for axis, letter in zip(reversed(unknown), reversed(missing), strict=False):
        letters[axis] = letter
    return "".join(letters) if sum(letter in USUAL_NAMES for letter in letters) >= 2 else None
