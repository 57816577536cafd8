"""The one way to run a network on a volume. The functions at the end each use a predictor once."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import fields
from functools import cached_property, partial
from threading import RLock
from typing import TYPE_CHECKING, Any, TypeAlias

from voxelith.api.volumes import as_paths, split_reading
from voxelith.arguments import AnyPath, as_path, listed
from voxelith.errors import ArgumentError
from voxelith.formats.options import LoadOptions
from voxelith.inference.arrays import run_in_memory
from voxelith.inference.execution import Execution, Kept
from voxelith.inference.files import CaseFiles, OnFiles
from voxelith.inference.model import open_models
from voxelith.inference.networks import Networks
from voxelith.inference.options import RunOptions
from voxelith.inference.profile import Profile
from voxelith.inference.recipe.prepared import Prepared
from voxelith.inference.tiling.summary import Tiling
from voxelith.runtime.plan_cache import PlanCache
from voxelith.runtime.pool import MemoryPool
from voxelith.system.forking import freed_by_forks
from voxelith.system.limits import highest_resident_bytes
from voxelith.system.locks import locked
from voxelith.volumes.arrays.scratch import Scratch
from voxelith.volumes.arrays.sliceables import is_dask_array

if TYPE_CHECKING:
    from voxelith.api.graph import Graph

Models: TypeAlias = "Graph | AnyPath | Sequence[Graph | AnyPath]"

_ONE_BUDGET = freed_by_forks(RLock)  # A budget is of the whole process, so it has room for one call at a time.


class Predictor:
    """A model that is ready to run on one volume after another, with the settings that it carries.

    `model` is a graph, a model's path, or a list of either whose outputs are averaged. The other arguments are those of
    `predict` and `predict_file`, and `options` override the model's `Settings` or say how files are read.

    It takes a snapshot of the weights, and keeps its plans and their memory from call to call. Any number of threads
    may call it. Under a `memory` budget it keeps neither, and calls take turns, so that the budget holds for them all.
    """

    _takes_snapshot = _keeps_plans = True

    def __init__(
        self,
        model: Models,
        output: str | None = None,
        *,
        overwrite: bool = False,
        params: AnyPath | None = None,
        any_size: bool = False,
        memory: int | str | None = None,
        scratch: AnyPath | None = None,
        workers: int | None = None,
        scheduler: Any = None,
        threads: int | None = None,
        device: str = "cpu",
        algorithm: str = "auto",
        precision: str = "exact",
        progress: Callable[[float], object] | None = None,
        on_input: Callable[[Prepared], object] | None = None,
        on_plan: Callable[[Tiling], object] | None = None,
        profile: Profile | None = None,
        mask: Any = None,
        folds: Sequence[int | str] | int | str | None = None,
        checkpoint: str | None = None,
        postprocess: bool = False,
        **options: Any,
    ) -> None:
        if params is not None and len(listed(model)) > 1:
            raise ArgumentError("params names the weights of one model, but there are several.")
        reading, settings = split_reading(options)
        means = memory, scratch, workers, scheduler, threads, device, algorithm, precision
        self._options = RunOptions(overwrite, params, reading, mask, *means, progress, on_input, on_plan, profile)
        has_budget, earlier_peak = self._options.process_bytes is not None, highest_resident_bytes()
        loading = LoadOptions.parse(params, any_size, folds, checkpoint, postprocess)
        models = open_models("predict", listed(model), loading)
        for each in models:
            if self._takes_snapshot:
                each.take_snapshot()
            elif memory is not None:  # Weights must be resident before a budget is made.
                each.open()
        self._kept = Kept(loading_peak=peak if (peak := highest_resident_bytes()) > earlier_peak else 0)
        self._networks = Networks(models, settings | {"output": output})
        # A later case may need a new plan, by when the file may have changed. In windows one plan serves all cases,
        # unless they are batches of slices, whose size follows the case.
        has_one_plan = self._networks.settings.window is not None and self._networks.rank == 3
        for each in models if self._keeps_plans and not has_one_plan else ():
            each.open()
        self._networks.check_fit()
        if postprocess and self._networks.output != "labels":
            raise ArgumentError("--postprocess applies only to the output --labels.")
        if not has_budget and (self._keeps_plans or reading.frame == "all" or reading.channel == "each"):
            self._kept.plans, self._kept.pool = PlanCache(), MemoryPool()
        self._turn = _ONE_BUDGET if has_budget and self._takes_snapshot else nullcontext()

    def __call__(self, volume: Any, /, *others: Any, out: Any = None) -> Any:
        """Return what `predict` does. A network with several inputs takes a volume for each, in its order."""
        has_list = not others and isinstance(self._networks.channels, tuple) and isinstance(volume, list | tuple)
        turn = nullcontext() if is_dask_array(volume) else self._turn  # Its tasks may be other predictors' calls.
        with turn, Scratch(self._options.scratch) as scratch:
            execution = Execution(self._options, self._kept, scratch)
            return run_in_memory(self._networks, volume if has_list else [volume, *others], out, execution)

    def run(
        self,
        source: AnyPath | Sequence[AnyPath],
        destination: AnyPath,
        *,
        preview: AnyPath | None = None,
        report: AnyPath | None = None,
    ) -> None:
        """Do what `predict_file` does."""
        sources, result = as_paths("predict_file", source), as_path("predict_file", destination)
        picture, record = (None if path is None else as_path("predict_file", path) for path in (preview, report))
        files, runner = CaseFiles(sources, result, picture, self._options.mask), self._on_files
        runner.check_case_distinct(files, record)
        with self._turn, runner.open_report(record) as opened, locked(result, picture):
            found = runner.run(files, opened)
            if opened:
                opened.add(sources, result, "done", **found)

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process gets the weights and the options, and makes its own plans."""
        options = {field.name: getattr(self._options, field.name) for field in fields(RunOptions)}
        options |= {**vars(options.pop("reading")), **self._networks.overrides, "params": None}
        return partial(Predictor, **options), ([model.open() for model in self._networks.models],)

    @cached_property
    def _on_files(self) -> OnFiles:
        return OnFiles(self._networks, self._options, self._kept)


class OneRun(Predictor):
    """A predictor for a single call, which needs no snapshot. If its plan is on disk, it opens no model."""

    _takes_snapshot = _keeps_plans = False


class OneBatch(Predictor):
    """A predictor for the cases of a single call, which share their plans."""

    _takes_snapshot = False


def predict(
    graph: Graph | Sequence[Graph],
    volume: Any,
    output: str | None = None,
    *,
    memory: int | str | None = None,
    out: Any = None,
    scratch: AnyPath | None = None,
    threads: int | None = None,
    device: str = "cpu",
    algorithm: str = "auto",
    precision: str = "exact",
    progress: Callable[[float], object] | None = None,
    on_plan: Callable[[Tiling], object] | None = None,
    profile: Profile | None = None,
    **settings: Any,
) -> Any:
    """Run a network on a volume of shape (D, H, W) or (C, D, H, W), or on a list with one for each of its inputs.

    "raw" returns the network's (classes, D, H, W) as they are. "probabilities" adds a softmax, or a sigmoid for one
    class, unless the network ends in either. "labels" returns the likeliest class as (D, H, W), in the smallest
    unsigned type that fits; one class is thresholded at a probability of a half. 2-D and 1-D networks work alike, and
    a 2-D one takes a volume slice by slice.

    The graph's own `Settings` apply, and `settings` override them. With none, the output is raw, and the volume is
    only converted to the network's dtype. A `Volume` brings its geometry, and gives a `Volume` that has the result's.
    Outside a `mask`, both the volume and the result are 0.

    The volume and `out` may be any sliceable arrays, and a Dask array gives a lazy one. `memory` bounds the process's
    resident size: what does not fit runs in exact tiles, if need be through files in `scratch`. With a `window` it
    slides instead, as MONAI does. The outputs of several graphs, and for the `mirror` images, are averaged.

    `precision="half"` stores the tensors between layers in 16 bits. On the `device` "cuda", `memory` bounds the tensors
    on the GPU instead.

    `on_plan` is told the plan before the work. `progress` gets the share done, and cancels by returning False.

    Each call plans anew. For many volumes, make a `Predictor`.
    """
    from voxelith.api.graph import check_graph  # The caller has a graph, so the compiler is there already.

    graphs = [check_graph("predict", each) for each in listed(graph)]
    for name in settings.keys() & {"overwrite", *LoadOptions._fields}:
        raise ArgumentError(f"There is no option {name!r} for arrays. It is one of predict_file's.")
    settings |= {"memory": memory, "scratch": scratch, "threads": threads, "device": device, "algorithm": algorithm}
    settings |= {"precision": precision, "progress": progress, "on_plan": on_plan, "profile": profile}
    kind = Predictor if out is None and is_dask_array(volume) else OneRun  # A lazy result needs the weights of now.
    return kind(graphs, output, **settings)(volume, out=out)


def predict_file(
    model: Models,
    source: AnyPath | Sequence[AnyPath],
    destination: AnyPath,
    output: str | None = None,
    *,
    preview: AnyPath | None = None,
    report: AnyPath | None = None,
    **options: Any,
) -> None:
    """`predict`, from a volume's file or folder, or several as channels or inputs, to a file with its geometry.

    A classifier's destination ends in .json or .csv. `preview` names a PNG file for three slices with the labels laid
    over them, and `report` a JSON or CSV file for the run's record. `options` are `overwrite`, those of `load` and of
    `read_volume`, and those of `predict` but for `out`. `on_input` is given what the network will be fed.
    From Zarr to Zarr, the work can go to so many new `workers`, or to the Dask `scheduler` with this address or
    client; `memory` and `threads` are then each's.

    All that can be checked is checked before the network runs. Each output appears whole or not at all, and replaces
    an earlier one only under `overwrite`. An output that another run is writing is refused. A run to Zarr continues
    if it is started again.
    """
    OneRun(model, output, **options).run(source, destination, preview=preview, report=report)
