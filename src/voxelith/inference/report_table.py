"""A report as a CSV table, with a row for each case and label.

A table has no room for a heading. So a case's first row ends in a `record`, with what continuing needs: its whole
paths, digests of the models and settings, how many rows it has, and their checksum. A spreadsheet rounds numbers and
turns names into dates when it saves, and the checksum keeps such figures from passing for ours.
"""

import codecs
import csv
import hashlib
import io
import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import islice
from typing import Any, TypeAlias

from voxelith.inference.report_file import FORMAT, CannotContinue, Keys, ReportFile, check_deciding, check_format

_Row: TypeAlias = list[str]

_FIGURES = ("frame", "channel", "slice", "label", "name", "voxels", "millilitres", "score")
_COLUMNS = ["case", "input", "output", "status", *_FIGURES, "error", "record"]
_STATUS = _COLUMNS.index("status")
_FORMULA_SIGNS = ("=", "+", "-", "@")


class TableFile(ReportFile):
    """A case that was read keeps its `rows`, which are written again as they are."""

    _ENDING = b""

    @cached_property
    def _digests(self) -> dict[str, str]:
        # Equal numbers, such as 1 and 1.0, must have one digest.
        return {key: _digest(part) for key, part in json.loads(json.dumps(self._deciding), parse_int=float).items()}

    def _encode(self, heading: Keys, cases: Sequence[Keys], is_running: bool) -> bytes:
        # Without the byte order mark, Excel does not take the file for UTF-8.
        return b"".join([codecs.BOM_UTF8, _lines([_COLUMNS]), *map(self._encode_case, cases)])

    def _encode_case(self, case: Keys) -> bytes:
        return _lines(case.get("rows") or self._rows(case))

    def _rows(self, case: Keys) -> list[_Row]:
        own = (case["name"], " + ".join(case["inputs"]), case["output"], case["status"])
        items = [item | {"label": item["value"]} for item in (*case.get("labels", ()), *case.get("scores", ()))]
        rows = [list(map(cell, (*own, *map(item.get, _FIGURES), case.get("error"), None))) for item in items or [{}]]
        record = {"format": FORMAT, **self._digests, "rows": len(rows)}
        record |= {key: case[key] for key in ("sha256", "resolved") if key in case}
        rows[0][-1] = json.dumps(record | {"checksum": _checksum(rows, record)})
        return rows

    def _decode(self, text: bytes) -> dict[str, Any]:
        decoded = text.decode("utf-8-sig", "replace")
        rows = _numbered_rows(decoded)
        if next(rows, (1, None))[1] != _COLUMNS:
            raise CannotContinue(
                f"its first row is not {','.join(_COLUMNS)}. It is another table, or a spreadsheet has changed its "
                "columns or its separator"
            )
        cases, is_torn = [], False
        for number, first in rows:
            record = _record(first)
            own = [first, *(row for _, row in islice(rows, record["rows"] - 1 if record else 0))]
            if record and record.pop("checksum") == _checksum(own, record):
                check_deciding(record, self._digests)
                cases.append({**record, "name": first[0], "status": first[_STATUS], "rows": own})
                continue
            if next(rows, None) or not (is_torn := _is_torn(own, record, decoded)):
                raise CannotContinue(
                    f"the case that begins in row {number} is not as Voxelith wrote it. It was edited or sorted, or a "
                    "spreadsheet changed its values on saving"
                )
        is_repeated = len({case["resolved"]["output"] for case in cases}) < len(cases)
        return {"cases": cases, "running": is_torn or is_repeated}


def cell(value: object) -> str:
    """Return a value as the text of a CSV cell. An apostrophe keeps a spreadsheet from running text as a formula."""
    if not isinstance(value, str):
        return "" if value is None else str(value)
    # A file's name may hold bytes that are not UTF-8, and readers stop at a null character.
    text = value.encode(errors="backslashreplace").decode().replace("\0", "\\x00")
    return f"'{text}" if text.startswith(("\t", "\r", "\n")) or text.lstrip().startswith(_FORMULA_SIGNS) else text


def _lines(rows: Iterable[_Row]) -> bytes:
    csv.writer(text := io.StringIO()).writerows(rows)
    return text.getvalue().encode()


def _numbered_rows(text: str) -> Iterator[tuple[int, _Row]]:
    """Yield the rows that are not empty, with the numbers that a spreadsheet shows."""
    try:
        yield from ((n, row) for n, row in enumerate(csv.reader(io.StringIO(text, newline="")), 1) if any(row))
    except csv.Error as error:
        raise CannotContinue(f"it cannot be read as a table ({error})") from error


def _record(row: _Row) -> dict[str, Any] | None:
    """Return the record in a row, or None if it has none."""
    with suppress(ValueError, TypeError, LookupError):
        check_format((record := json.loads(row[len(_COLUMNS) - 1]))["format"])
        return dict(record)
    return None


def _is_torn(rows: Sequence[_Row], record: Keys | None, text: str) -> bool:
    """Tell whether the last case of a table's text is only the start of one, as a power cut leaves it."""
    ends_in_a_row = not text.endswith("\n") or text.count('"') % 2 == 1
    is_row_cut = ends_in_a_row and len(rows[-1]) < len(_COLUMNS)
    if record is None:
        return is_row_cut or (ends_in_a_row and bool(rows[0][_STATUS]))
    whole = rows[:-1] if is_row_cut else rows
    return len(whole) < record["rows"] and all(row[0] == rows[0][0] for row in whole)


def _checksum(rows: Sequence[_Row], record: Keys) -> str:
    """Return a digest of a case's record and of all its other cells."""
    return _digest([record, rows[0][:-1], rows[1:]])


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]
