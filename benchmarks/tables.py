"""Markdown tables."""


def line(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def heading(*cells: str) -> None:
    line(*cells)
    line("---", *["---:"] * (len(cells) - 1))
