"""What `vx.inspect` and `vx.Profile` find, as text."""

from collections.abc import Iterator, Sequence
from typing import Any

from voxelith.cli.options import format_settings
from voxelith.errors import printable
from voxelith.inference.profile import Profile
from voxelith.shapes import format_shape


def format_report(report: dict[str, Any]) -> str:
    rows = [("layer", "op", "shape", "parameters", "multiply-adds", "kernel")]
    rows += [(x["name"], "input", format_shape(x["shape"]), "", "", "") for x in report["inputs"]]
    for layer in report["layers"]:
        counts = _count(layer["parameters"]), _count(layer["multiply_adds"])
        kernels = "?" if layer["kernels"] is None else ", ".join(layer["kernels"]) or "-"
        rows.append((layer["name"], layer["op"], format_shape(layer["shape"]), *counts, kernels))
    rows.append(("total", "", "", _count(report["parameters"]), _count(report["multiply_adds"]), ""))
    outputs = (f"Output {y['name']}: {y['dtype'] or '?'} {format_shape(y['shape'])}" for y in report["outputs"])
    lines = [*_table(rows, "<<<>><"), "", *outputs, *_valid_sizes(report), *_fields(report), "", *_plan(report)]
    lines += [
        "",
        "Settings:" + " none" * (not report["settings"]),
        *(f"  {x}" for x in format_settings(report["settings"])),
    ]
    lines += ["", f"Folds: {', '.join(report['folds'])}"] if "folds" in report else []
    text = "\n".join(map(printable, lines))
    if "earlier_stage" not in report:
        return text
    between = "That is the first stage of a cascade. The second takes the scan, and a channel for each of its labels:"
    return f"{format_report(report['earlier_stage'])}\n\n{between}\n\n{text}"


def format_profile(profile: Profile) -> str:
    total, (operations, copied) = sum(layer.seconds for layer in profile.layers), profile.ceilings
    rows = [("layer", "ms", "of all", "of FMA", "of copy", "kernel")]
    for layer in profile.layers:
        shares = (f"{share:.0%}" for share in (layer.seconds / total, layer.fma_share, layer.copy_share))
        rows.append((layer.name, f"{1e3 * layer.seconds:,.1f}", *shares, "; ".join(layer.kernels)))  # type: ignore[arg-type]
    rows.append(("total", f"{1e3 * total:,.1f}", "", "", "", ""))
    limits = f"Ceilings: FMA {operations / 1e9:.0f} GFLOP/s, copy {copied / 1e9:.1f} GB/s (read plus written)."
    return "\n".join([*_table(rows, "<>>>><"), "", limits])


def _count(number: int | None) -> str:
    return "?" if number is None else f"{number:,}" if number else ""


def _table(rows: Sequence[Sequence[str]], sides: str) -> Iterator[str]:
    """Never wrapped or cut, so that each layer stays one line for grep."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        yield "  ".join(f"{c:{side}{n}}" for c, side, n in zip(row, sides, widths, strict=True)).rstrip()


def _valid_sizes(report: dict[str, Any]) -> Iterator[str]:
    for name, axes in report["valid_sizes"].items():
        if axes is None or any(not axis["axis"].startswith("axis") or axis.get("remainders") for axis in axes):
            yield from ["", f"Valid sizes of {name}:" + " its rank is not known" * (axes is None)]
            yield from (f"  {axis['axis']}: {axis['description']}" for axis in axes or ())
    if not report["valid_sizes_exact"]:
        yield "Sizes may have to meet more conditions, which are not determined."


def _fields(report: dict[str, Any]) -> Iterator[str]:
    heading = None
    for field in report["receptive_fields"] or ():
        if heading != (heading := f"Receptive field of {field['output']} in {field['input']}:"):
            yield from ["", heading]
        local = f"{field['size']} voxels, stride {field['stride']}, offset {field['offset']}"
        through = "the whole axis, through the statistics of norms; apart from those " * field["through_norms"]
        yield f"  {field['axis']}: " + ("the whole axis" if field["size"] is None else through + local)


def _plan(report: dict[str, Any]) -> Iterator[str]:
    if report["planned_for"] is None:
        yield "Multiply-adds, kernels, receptive field and memory need more of the shapes: give --shape."
        return
    name, shape = next(iter(report["planned_for"].items()), ("no input", ()))
    yield f"Multiply-adds, kernels and memory are for {name} {format_shape(shape)}."
    yield f"Planned peak memory: {report['peak_memory'] / 2**20:,.1f} MiB"
