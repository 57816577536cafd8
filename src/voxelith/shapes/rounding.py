"""Division of sizes that rounds up."""


def ceil_div(size: int, divisor: int) -> int:
    return -(-size // divisor)


def round_up(size: int, multiple: int) -> int:
    return ceil_div(size, multiple) * multiple


def even_share(size: int, most: int) -> int:
    """Return the piece size that cuts `size` most evenly into the fewest pieces of at most `most`."""
    return ceil_div(size, ceil_div(size, max(most, 1))) if size else 1
