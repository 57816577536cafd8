"""A batch's report: which entry is whose, what it costs, and what stops it halfway."""

import errno
import json
import os
import shutil
from pathlib import Path

import pytest

import voxelith as vx
from tests.support.batches import batch, counted, entries, hidden, save_cases, save_model, state
from tests.support.systems import make_link
from voxelith.inference.report import Report

HEADING = {"models": [], "settings": {}, "reading": {}, "options": {}}


@pytest.fixture(autouse=True)
def cases(here):
    save_model()
    save_cases(a=10, b=20, c=30)


def as_version_0_1_wrote_it(name="r.json"):
    report = json.loads(Path(name).read_text())
    for case in report["cases"]:
        del case["resolved"]
    Path(name).write_text(json.dumps(report, indent=2))


@pytest.mark.parametrize("bright", [10, 77], ids=["the same scan", "another scan"])
def test_two_sites_with_the_same_names_are_both_kept(monkeypatch, bright):
    root = Path.cwd()
    for site, voxels in {"north": 10, "south": bright}.items():
        save_cases(root / site / "in", a=voxels)
        monkeypatch.chdir(root / site)
        assert batch(model="../m.onnx", report="../r.json") == ["done"]
    monkeypatch.chdir(root)
    assert counted() == [10, bright] and batch("north/in", "north/out") == ["skipped"]


@pytest.mark.parametrize("is_old", [False, True])
def test_a_case_is_found_from_any_folder_and_by_any_spelling(monkeypatch, is_old):
    batch()
    if is_old:
        as_version_0_1_wrote_it()
    Path("out/b.nii").unlink()
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    make_link("link", "../out")
    assert batch(Path("../in").absolute(), "link", "../m.onnx", report="../r.json") == ["skipped", "done", "skipped"]
    assert counted("../r.json") == [10, 20, 30]


def test_an_old_report_keeps_the_figures_of_another_site(monkeypatch):
    for site, voxels in {"north": 10, "south": 77}.items():
        save_cases(f"{site}/in", a=voxels)
    monkeypatch.chdir("north")
    batch(model="../m.onnx", report="../r.json")
    as_version_0_1_wrote_it("../r.json")
    monkeypatch.chdir("../south")
    assert batch(model="../m.onnx", report="../r.json") == ["done"] and counted("../r.json") == [10, 77]


@pytest.mark.parametrize("move", [shutil.copytree, shutil.move])
def test_a_project_may_move(move):
    save_cases("old/in", a=10, b=20)
    batch("old/in", "old/out", report="old/r.json")
    move("old", "new")
    Path("new/out/b.nii").unlink()
    assert batch("new/in", "new/out", report="new/r.json") == ["skipped", "done"] and counted("new/r.json") == [10, 20]


def test_the_report_or_the_inputs_may_move_alone():
    batch()
    Path("records").mkdir()
    Path("r.json").rename("records/r.json")
    assert batch(report="records/r.json") == ["skipped"] * 3
    Path("in").rename("staged")
    Path("out/b.nii").unlink()
    assert batch("staged", report="records/r.json") == ["skipped", "done", "skipped"]
    assert counted("records/r.json") == [10, 20, 30]


def test_a_later_run_keeps_the_heading_and_notes_its_own_options():
    batch(threads=1)
    Path("out/b.nii").unlink()
    batch(threads=2)
    report = json.loads(Path("r.json").read_text())
    assert list(report) == ["format", "version", "models", "settings", "reading", "options", "cases"]
    assert report["format"] == report["options"]["threads"] == 1
    assert [case.get("options", {}).get("threads") for case in report["cases"]] == [None, 2, None]


def test_a_case_is_in_the_report_when_it_is_told_as_done():
    seen = []
    batch(on_case=lambda case: case.status == "done" and seen.append(counted()))
    assert seen == [[10], [10, 20], [10, 20, 30]]


def test_each_case_costs_the_same(monkeypatch):
    encoded, dumps, costs = [], json.dumps, []
    monkeypatch.setattr(json, "dumps", lambda *a, **k: encoded.append(len(text := dumps(*a, **k))) or text)
    with Report(Path("r.json"), HEADING, continues=False, overwrite=False) as report:
        for number in range(100, 300):
            encoded.clear()
            report.add([Path(f"in/{number}.nii")], Path(f"out/{number}.nii"), "done", sha256="0", labels=[0] * 100)
            costs.append((sum(encoded), Path("r.json").stat().st_ino))  # A file that is written anew is another inode.
    assert len(set(costs[1:])) == 1 and len(entries()) == 200


def test_a_full_disk_leaves_the_report_whole_and_the_figures_come_later(monkeypatch):
    def fsync(descriptor, real=os.fsync):
        if Path("out/b.nii").exists() and os.fstat(descriptor).st_size > room:
            raise OSError(errno.ENOSPC, "No space left on device")
        real(descriptor)

    def note_room(case):
        nonlocal room
        room = Path("r.json").stat().st_size if case.status == "done" else room

    room = 0
    with monkeypatch.context() as patch, pytest.raises(vx.OutputError, match=r"'r\.json': No space left"):
        patch.setattr(os, "fsync", fsync)
        batch(on_case=note_room)
    assert counted() == [10] and not hidden()
    before = state("out")
    assert batch() == ["skipped", "done", "done"] and counted() == [10, 20, 30]
    assert len(before) == 2 and before.items() <= state("out").items()


@pytest.mark.parametrize("filler", [b"", b"\0" * 99])
@pytest.mark.parametrize("share", [0.01, 0.5, 0.95])
def test_an_entry_that_a_power_cut_tore_is_made_again(share, filler):
    texts = []
    batch(on_case=lambda case: case.status == "done" and texts.append(Path("r.json").read_bytes()))
    start = texts[1].rindex(b"\n  ]")
    Path("r.json").write_bytes(texts[2][: start + int(share * (len(texts[2]) - start))] + filler)
    assert batch() == ["skipped", "skipped", "done"] and counted() == [10, 20, 30]


@pytest.mark.parametrize(
    ("damage", "words"),
    [(lambda text: text[:-200], "damaged"), (lambda text: text.replace('"format": 1', '"format": 2'), "later version")],
)
def test_a_report_that_cannot_be_continued_is_kept(damage, words):
    batch()
    Path("r.json").write_text(damage(Path("r.json").read_text()))
    before = state()
    with pytest.raises(vx.OutputError, match=words):
        batch()
    assert state() == before


def test_an_overwritten_result_does_not_keep_the_old_figures(monkeypatch):
    def add(self, sources, destination, status, real=Report.add, **more):
        if status == "done":
            raise KeyboardInterrupt
        real(self, sources, destination, status, **more)

    batch()
    save_cases(a=11)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Report, "add", add)
        batch(skip_existing=False, overwrite=True)
    assert batch() == ["done"] * 3 and counted() == [11, 20, 30]


def test_what_another_program_writes_to_the_report_is_kept():
    with pytest.raises(vx.OutputError, match="another program changed it"):
        batch(on_case=lambda case: case.name == "b" and Path("r.json").write_text("mine"))
    assert Path("r.json").read_text() == "mine"


def test_a_report_that_is_deleted_meanwhile_comes_back_whole():
    batch(on_case=lambda case: (case.name, case.status) == ("c", "started") and Path("r.json").unlink())
    assert counted() == [10, 20, 30]
