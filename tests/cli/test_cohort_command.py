"""A cohort in subfolders and its table, through the command."""

import csv
from pathlib import Path

import numpy as np
import pytest

import voxelith as vx
from tests.support.batches import hidden, save_model, save_scan, state
from tests.support.scans import voxelith


@pytest.fixture(autouse=True)
def study(here):
    save_model()
    for name, bright in {"s1/anat/T1w": 10, "s1/anat/T2w": 15, "=s2/anat/T1w": 20}.items():
        save_scan(f"study/{name}.nii.gz", bright)


def run(flags="", output="results", code=0):
    return voxelith(
        f"run m.onnx study -o {output} --labels --pattern '**/T1w.nii.gz' --report volumes.csv {flags}", code
    )


def table(*columns):
    with Path("volumes.csv").open(encoding="utf-8-sig", newline="") as file:
        return [tuple(map(row.get, columns)) for row in csv.DictReader(file) if row["label"] != "0"]


@pytest.mark.parametrize("flags", ["", "--memory 8GB"])
def test_results_keep_their_subfolders(flags):
    run(f"--preview pictures {flags}")
    assert table("case", "voxels") == [("'=s2/anat/T1w", "20"), ("s1/anat/T1w", "10")]
    assert [float(size) for (size,) in table("millilitres")] == pytest.approx([0.2, 0.1])
    assert np.asarray(vx.read_volume("results/s1/anat/T1w.nii.gz")).sum() == 10
    assert set(state("pictures")) == {Path("pictures", name, "anat/T1w.png") for name in ("s1", "=s2")}
    assert hidden() == []


def test_a_cohort_is_continued_with_its_results_inside_it():
    Path("study/s3").mkdir()
    Path("study/s3/T1w.nii.gz").write_text("no scan")
    run(output="study/derivatives", code=1)
    assert table("case", "status")[2:] == [("s3/T1w", "failed")] and "s3" in table("error")[2][0]
    finished = state("study/derivatives/s1")
    save_scan("study/s3/T1w.nii.gz", 30)
    Path("study/derivatives/=s2/anat/T1w.nii.gz").unlink()
    for _ in range(2):
        run("--skip-existing", output="study/derivatives")
        assert table("case", "voxels") == [("'=s2/anat/T1w", "20"), ("s1/anat/T1w", "10"), ("s3/T1w", "30")]
    assert state("study/derivatives/s1") == finished


def test_the_table_of_another_model_is_kept():
    run()
    save_model(limit=0.5)
    before = state()
    assert "exists already" in run(code=1)
    assert "the models changed" in run("--skip-existing", code=1)
    assert state() == before
