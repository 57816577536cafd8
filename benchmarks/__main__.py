"""Measures each case on every engine, and prints Markdown tables."""

import argparse
import os
from functools import partial
from importlib.metadata import version
from pathlib import Path


def main() -> None:
    os.environ["THP_MEM_ALLOC_ENABLE"] = "1"  # PyTorch then allocates in huge pages, as Voxelith does.
    # Imported here because each worker imports this module, and a peer's memory must not include Voxelith.
    from benchmarks import (
        chart,
        convolutions,
        files,
        hippocampus,
        large,
        memory,
        operator_gradients,
        operators,
        precision,
        predicting,
        products,
        scaling,
        schedules,
        survey,
        threads,
        training,
        voxel_cost,
    )
    from benchmarks.cases import CASES
    from voxelith.backends.cpu.jit import host_target
    from voxelith.runtime.ceilings import ceilings
    from voxelith.system.cores import default_threads

    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("words", nargs="*", help="measure only the cases whose names or groups contain one of these")
    parser.add_argument("--threads", type=int, default=default_threads())
    parser.add_argument("--rounds", type=int, help="timed runs of each engine: by default 9, or 3 for a network")
    parser.add_argument("--chart", type=Path, help="also draw the speed-ups in this file")
    parser.add_argument("--seed", type=int, default=0, help="draws every size that is not fixed")
    arguments = parser.parse_args()
    every_case = [*survey.networks(arguments.seed), *survey.layers(arguments.seed), *CASES]

    def is_wanted(*names: str) -> bool:
        return any(word in name for word in arguments.words or [""] for name in names)

    cases = [case for case in every_case if is_wanted(case.name, case.group) and case.is_at_hand]
    big, tiny = ([c for c in group if is_wanted(c.name, "operator")] for group in (operators.LARGE, operators.TINY))
    reports = {"scaling": scaling.report, "threads": threads.report, "simulation": threads.report_simulation}
    reports |= {"files": files.report, "tiles": large.report_tiles, "windows": large.report_windows}
    reports |= {"predictor": predicting.report, "memory": partial(memory.report, arguments.seed)}
    reports |= {"precision": precision.report, "hippocampus": hippocampus.report}
    reports |= {"schedules": partial(schedules.report, arguments.seed, rounds=arguments.rounds or 9)}
    reports |= {"voxel-cost": partial(voxel_cost.report, arguments.seed, rounds=arguments.rounds or 3)}
    reports |= {
        "first-call": training.report_first_step,
        "accuracy": partial(training.report_gradients, arguments.seed),
    }
    every_job = {"training": training.survey_jobs(arguments.seed), "bridge": training.JOBS}
    jobs = [found for group, each in every_job.items() if (found := [j for j in each if is_wanted(j.name, group)])]
    backward = [case for case in operator_gradients.GRADIENTS if is_wanted(case.name)]
    matrices = [case for case in products.PRODUCTS if is_wanted(case.name, "products")]
    if not (cases or big or tiny or jobs or backward or matrices or is_wanted(*reports)):
        groups = every_case, operators.LARGE, operators.TINY, operator_gradients.GRADIENTS, products.PRODUCTS
        names = (case.name for group in (*groups, *every_job.values()) for case in group)
        parser.error("no case matches. The cases are " + ", ".join([*names, *reports]))

    operations, copied = ceilings(arguments.threads, tries=20)
    print(", ".join(f"{name} {version(name)}" for name in ("voxelith", "torch", "onnxruntime", "openvino")))
    print(f"{arguments.threads} threads, {host_target().name}, seed {arguments.seed}.", end=" ")
    print(f"Ceilings: FMA {operations / 1e9:.0f} GFLOP/s, copy {copied / 1e9:.1f} GB/s (read plus written).")
    rows = convolutions.report(cases, arguments.threads, arguments.rounds, (operations, copied))
    if rows and arguments.chart:
        chart.draw(rows, arguments.chart)
    for name in filter(is_wanted, reports):
        reports[name](arguments.threads)
    for group in jobs:
        training.report(group, arguments.threads, arguments.rounds or 5)
    if backward:
        operator_gradients.report(backward, arguments.threads, arguments.rounds or 9)
    if matrices:
        products.report(matrices, arguments.threads, arguments.rounds or 9)
    if big:
        operators.report_large(big, arguments.threads, arguments.rounds or 9)
    if tiny:
        operators.report_tiny(tiny)


if __name__ == "__main__":
    main()
