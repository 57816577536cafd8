"""What the system says of this process's memory and CPUs, in containers, sandboxes and batch jobs."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import voxelith as vx
from tests.support.helpers import normal, relative_error
from tests.support.small_networks import dilated
from voxelith.system import limits
from voxelith.system.cores import container_quotas

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has these limits")


def fake_system(root, membership, mounts, files):
    """`mounts` has, for each, its top in the hierarchy, its mount point, and what follows the dash."""
    table = [f"{30 + i} 20 0:{i} {top} {point} rw shared:{i} - {kind}" for i, (top, point, kind) in enumerate(mounts)]
    table.append("20 1 8:1 / / rw - ext4 /dev/root rw")
    for name, text in {"proc/self/cgroup": membership, "proc/self/mountinfo": "\n".join(table), **files}.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return root


@pytest.mark.parametrize(
    ("membership", "mounts", "folder"),
    [
        ("3:cpuacct,cpu:/job", [], "sys/fs/cgroup/cpu,cpuacct/job"),
        ("3:cpuacct,cpu:/job", [], "sys/fs/cgroup/cpu"),
        ("3:cpuacct,cpu:/job", [("/", "/sys/fs/cgroup/cpu,cpuacct", "cgroup cgroup rw,cpuacct,cpu")], None),
        ("3:cpu:/job\n2:cpuset:/other", [("/", "/cgroup/cpu", "cgroup none rw,cpu")], "cgroup/cpu/job"),
        ("3:cpu:/job", [("/", "/my\\040groups", "cgroup none rw,cpu")], "my groups/job"),
        ("3:cpu:/docker/1f/job", [("/docker/1f", "/limits", "cgroup cgroup rw,cpu")], "limits/job"),
        (
            "3:cpu:/a/job",
            [
                ("/", "/set", "cgroup cgroup rw,cpuset"),
                ("/b", "/b", "cgroup cgroup rw,cpu"),
                ("/a", "/a", "cgroup cgroup rw,cpu"),
            ],
            "a/job",
        ),
    ],
)
def test_a_cpu_quota_is_found_wherever_its_controller_is_mounted(tmp_path, membership, mounts, folder):
    folder = folder or "sys/fs/cgroup/cpu,cpuacct/job"
    files = {f"{folder}/cpu.cfs_quota_us": 250_000, f"{folder}/cpu.cfs_period_us": 100_000}
    others = {f"{other}/cpu.max": "100000 100000" for other in ("set", "b")}
    assert container_quotas(fake_system(tmp_path, membership, mounts, files | others)) == (3,)


def test_version_2_beside_version_1(tmp_path):
    mounts = [("/", "/sys/fs/cgroup/unified", "cgroup2 cgroup2 rw,nsdelegate")]
    files = {"sys/fs/cgroup/unified/job/cpu.max": "200000 100000"}
    assert container_quotas(fake_system(tmp_path, "1:name=systemd:/\n0::/job", mounts, files)) == (2,)


@pytest.mark.parametrize(
    ("high", "most", "statistics", "want"),
    [
        (900, "max", True, 300),
        (900, 2000, True, 300),
        ("max", 800, True, 200),
        (500, 2000, True, 0),
        (900, "max", False, 200),
    ],
)
def test_the_lower_of_memory_high_and_memory_max_counts(tmp_path, high, most, statistics, want):
    files = {"memory.high": high, "memory.max": most, "memory.current": 700}
    files |= {"memory.stat": "anon 600\ninactive_file 100"} if statistics else {}
    files = {f"sys/fs/cgroup/job/{name}": text for name, text in files.items()}
    assert limits.free_bytes(fake_system(tmp_path, "0::/job/step", [], files)) == want


def test_a_run_where_the_system_keeps_no_peak(rng, tmp_path, monkeypatch):
    """gVisor's /proc/self/status has no VmHWM."""
    read_text, status = Path.read_text, "Name:\tpython\nVmSize:\t9000 kB\nVmRSS:\t5000 kB\n"
    monkeypatch.setattr(
        Path,
        "read_text",
        lambda path, *a, **k: status if path == Path("/proc/self/status") else read_text(path, *a, **k),
    )
    graph, volume = dilated(rng, (1,)), normal(rng, 5, 6, 7)
    np.save(tmp_path / "in.npy", volume)
    vx.predict_file(graph, tmp_path / "in.npy", tmp_path / "out.npy")
    assert relative_error(np.load(tmp_path / "out.npy"), vx.predict(graph, volume)) < 1e-6
    assert limits.highest_resident_bytes() > 10e6


@on_linux
@pytest.mark.parametrize(("limit", "size"), [("RLIMIT_AS", "vms"), ("RLIMIT_DATA", "data")])
def test_the_default_budget_keeps_to_the_limits_of_the_process(rng, tmp_path, limit, size):
    """All at once, the network's two layers would take 900 MB."""
    dilated(rng, (1, 1), width=16).save(tmp_path / "model.onnx")
    script = f"""
import resource, numpy as np, psutil, voxelith as vx
graph, volume, plans = vx.load("model.onnx"), np.ones((192, 192, 192), np.float32), []
most = psutil.Process().memory_info().{size} + 700_000_000
resource.setrlimit(resource.{limit}, (most, most))
labels = vx.predict(graph, volume, "labels", on_plan=plans.append)
print(plans[0].is_whole, labels[100, 100, 100] == vx.predict(graph, volume[:9, :9, :9], "labels")[4, 4, 4])
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout == "False True\n", done.stderr
