"""Reports as CSV tables."""

import csv
import io
import os
from pathlib import Path

import pytest

import voxelith as vx
from voxelith.inference.report import Report

pytestmark = pytest.mark.usefixtures("here")

TABLE = Path("volumes.csv")
HEADING = {"models": [{"path": "m.onnx", "digest": "1"}], "settings": {"spacing": 1}, "reading": {}, "options": {}}


def opened(continues=True, overwrite=False, **changes):
    return Report(TABLE, HEADING | changes, continues, overwrite)


def files(case):
    return [Path(f"in/{case}.nii")], Path(f"out/{case}.nii.gz")


def add(report, case, voxels=3, label_name="brain", **more):
    labels = [(0, None, 7, None), (1, label_name, voxels, voxels * 0.1)]
    labels = [dict(zip(("value", "name", "voxels", "millilitres"), label, strict=True)) for label in labels]
    report.add(*files(case), "done", sha256=case, labels=labels, **more)


def write(*cases):
    with opened() as report:
        for case in cases:
            add(report, case)
    return TABLE.read_bytes()


def columns(*names):
    with TABLE.open(encoding="utf-8-sig", newline="") as file:
        return [tuple(row[name] for name in names) for row in csv.DictReader(file)]


def test_a_row_for_each_case_and_label():
    with opened() as report:
        add(report, "a")
        add(report, "s/b", 20, name="s/b")
        report.add([Path("c_0000.nii"), Path("c_0001.nii")], Path("c.nii"), "failed", error='It is "bad",\nsadly.')
    assert columns("case", "status", "label", "name", "voxels", "millilitres", "error") == [
        ("a", "done", "0", "", "7", "", ""),
        ("a", "done", "1", "brain", "3", repr(3 * 0.1), ""),
        ("s/b", "done", "0", "", "7", "", ""),
        ("s/b", "done", "1", "brain", "20", "2.0", ""),
        ("c", "failed", "", "", "", "", 'It is "bad",\nsadly.'),
    ]
    assert columns("input", "output")[-1] == ("c_0000.nii + c_0001.nii", "c.nii")


def test_frames_channels_and_scores():
    label = {"value": 1, "name": None, "voxels": 2, "millilitres": None, "frame": 0, "channel": 3}
    scores = [{"value": 0, "name": "age", "score": -1.5, "slice": 0}, {"value": 1, "name": None, "score": None}]
    with opened() as report:
        report.add(*files("a"), "done", sha256="", labels=[label])
        report.add([Path("b.nii")], Path("b.json"), "done", sha256="", labels=[], scores=scores)
        report.add(*files("c"), "done", sha256="", labels=[])
    assert columns("case", "frame", "channel", "slice", "label", "name", "voxels", "score") == [
        ("a", "0", "3", "", "1", "", "2", ""),
        ("b", "", "", "0", "0", "age", "", "-1.5"),
        ("b", "", "", "", "1", "", "", ""),
        ("c", "", "", "", "", "", "", ""),
    ]


@pytest.mark.parametrize("start", ["=", "+", "-", "@", "\t", "\r", " ="])
def test_text_that_starts_like_a_formula_stays_text(start):
    text = f"{start}SUM(1,2)"
    with opened() as report:
        add(report, "a", label_name=text, name=text)
        report.add([Path(text)], Path(text), "failed", error=text)
    write("b")  # Continuing adds no second apostrophe.
    assert columns("case", "name")[1] == (f"'{text}",) * 2
    assert columns("case", "input", "output", "error")[2] == (f"'{text}",) * 4


def test_names_in_any_script():
    with opened() as report:
        add(report, "Müller 脳", label_name="a\0b")
        add(report, "a\udcff")  # It stands for a byte that is not UTF-8.
    assert TABLE.read_bytes().startswith(b"\xef\xbb\xbfcase,")
    assert columns("case", "name")[1::2] == [("Müller 脳", "a\\x00b"), ("a\\udcff", "brain")]
    assert opened().has_figures(*files("Müller 脳")) and opened().has_figures(*files("a\udcff"))


def test_a_table_is_replaced_only_when_asked():
    before = write("a")
    with pytest.raises(vx.OutputError, match="exists already"):
        opened(continues=False)
    assert TABLE.read_bytes() == before
    with opened(continues=False, overwrite=True) as report:
        report.withdraw_figures(*files("b"))
        add(report, "b")
    assert columns("case") == [("b",)] * 2


def test_continuing_after_a_kill_repeats_no_row():
    with opened() as report:
        add(report, "a", name="s/a")
        report.add(*files("b"), "failed", error="No.")
    killed = opened()
    killed.withdraw_figures(*files("a"))
    assert columns("case", "status")[-1] == ("s/a", "started")
    assert not opened().has_figures(*files("a"))
    add(killed, "a", 5, name="s/a")
    add(killed, "b", 6)
    with opened(settings={"spacing": 1.0}, models=[{"path": "moved.onnx", "digest": "1"}]) as report:
        assert report.has_figures(*files("a")) and report.has_figures(*files("b"))
        assert report.entry_of_result(files("a")[1]).keys["sha256"] == "a"
    assert columns("case", "voxels") == [("s/a", "7"), ("s/a", "5"), ("b", "7"), ("b", "6")]


def test_a_torn_last_case_is_left_out():
    first, label = write("a"), 'é,\n"x"'
    with opened() as report:
        add(report, "b", label_name=label)
    whole = TABLE.read_bytes()
    for size in range(len(first), len(whole) - 2):
        TABLE.write_bytes(whole[:size])
        with opened() as report:
            assert report.has_figures(*files("a")) and not report.has_figures(*files("b"))
        assert TABLE.read_bytes() == first


def test_a_case_is_appended(monkeypatch):
    with opened() as report:
        add(report, "a")
        before, node = TABLE.read_bytes(), TABLE.stat().st_ino
        add(report, "b")
        assert TABLE.stat().st_ino == node and (after := TABLE.read_bytes()).startswith(before)

        def full(_):
            raise OSError(28, "No space left on device")

        with monkeypatch.context() as patch, pytest.raises(vx.OutputError, match="No space"):
            patch.setattr(os, "fsync", full)
            add(report, "c")
        assert TABLE.read_bytes() == after


@pytest.mark.parametrize(
    "change", [{"models": [{"digest": "2"}]}, {"settings": {"spacing": 2}}, {"reading": {"frame": 0}}], ids=str
)
def test_another_run_s_table_is_refused(change):
    write("a")
    with pytest.raises(vx.OutputError, match=f"the {next(iter(change))} changed"):
        opened(**change)


def resaved(text, change=list, **dialect):
    csv.writer(saved := io.StringIO(), **dialect).writerows(change(list(csv.reader(io.StringIO(text, newline="")))))
    return saved.getvalue().encode()


@pytest.mark.parametrize(
    "save",
    [
        lambda text: resaved(text, lineterminator="\n"),
        lambda text: resaved(text, quoting=csv.QUOTE_ALL).rstrip(),
        lambda text: (text + ",,,,\r\n\r\n").encode(),
    ],
)
def test_a_table_that_was_saved_again_unchanged_continues(save):
    expected = write("a", "é", "c")
    TABLE.unlink()
    TABLE.write_bytes(save(write("a", "é").decode("utf-8-sig")))
    assert write("c") == expected


@pytest.mark.parametrize(
    ("save", "cause"),
    [
        (lambda text: b"", "its first row"),
        (lambda text: b"subject,age\r\na,3\r\n", "its first row"),
        (lambda text: resaved(text, delimiter=";"), "its first row"),
        (lambda text: text.encode("utf-16"), "its first row"),
        (lambda text: text.encode("cp1252"), "row 4 is not as"),
        (lambda text: text.replace(repr(3 * 0.1), "0.3").encode(), "row 2 is not as"),
        (lambda text: "0.3".join(text.rsplit(repr(3 * 0.1), 1)).rstrip().encode(), "row 4 is not as"),
        (lambda text: resaved(text, lambda rows: [rows[0], *rows[1::2], *rows[2::2]]), "row 2 is not as"),
        (lambda text: resaved(text, lambda rows: [*rows, ["total", *[""] * 13]]), "row 6 is not as"),
        (lambda text: (text + "total,20\r\n").encode(), "row 6 is not as"),
        (lambda text: text.replace('""format"": 1', '""format"": 2').encode(), "a later version"),
    ],
)
def test_a_table_that_is_not_as_it_was_written_is_refused_and_kept(save, cause):
    TABLE.write_bytes(changed := save(write("a", "é").decode("utf-8-sig")))
    with pytest.raises(vx.OutputError, match=cause):
        opened()
    assert TABLE.read_bytes() == changed
