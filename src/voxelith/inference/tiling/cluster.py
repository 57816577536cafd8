"""Spreads each stage's tiles over `dask.distributed`. Workers read and write the files themselves.

A tile can be computed twice without harm, so the scheduler may repeat those of a worker that dies.
Workers may join and leave at any time, as they do under Slurm and Kubernetes, and each gets tiles while it is there.
"""

import logging
import os
import pickle
import secrets
import signal
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any

import dask.config
import distributed

from voxelith.backends.cpu.driver.linking import Progress
from voxelith.errors import ClusterError
from voxelith.inference.tiling.running import TileRunner
from voxelith.inference.tiling.stage import Job, Store
from voxelith.inference.tiling.workers import compute_tile
from voxelith.runtime.budget import Budget
from voxelith.system.cores import default_threads
from voxelith.volumes.arrays.boxes import Index
from voxelith.volumes.arrays.scratch import Scratch

_TILES_IN_FLIGHT = 2  # for each worker
_WORKER_SHARE = 0.7  # of its memory limit. Dask pauses a worker at 0.8.
_PATIENCE_SECONDS, _POLL_SECONDS = 120, 0.5


class Cluster:
    """`size` and `threads` describe the workers that are there at the start. If it `may_grow`, others can follow."""

    def __init__(self, client: Any, threads: int | None, may_grow: bool = True) -> None:
        self._client, self._threads, self.may_grow = client, threads, may_grow
        self._shared_paths: list[Path] = []
        workers = self._present_workers()
        self.size, self.threads = len(workers), threads or max(worker["nthreads"] for worker in workers)

    def _present_workers(self) -> list[Any]:
        """Return the scheduler's description of each worker, once there is one."""
        deadline = time.monotonic() + _PATIENCE_SECONDS
        demand = self._client.submit(int, pure=False)  # An adaptive cluster starts no worker until a task waits.
        try:
            while not (workers := self._client.scheduler_info(n_workers=-1)["workers"]):
                if time.monotonic() > deadline:
                    raise ClusterError(f"The scheduler at {self._client.scheduler.address} has no workers.")
                time.sleep(_POLL_SECONDS / 10)
        finally:
            demand.release()
        return list(workers.values())

    def _ask_all(self, function: Callable[..., Any], *arguments: Any) -> dict[str, Any]:
        """Return each worker's answer by its address. A worker that leaves meanwhile gives none."""
        answers = self._client.run(function, *arguments, on_error="return")
        for answer in answers.values():
            if isinstance(answer, Exception) and not isinstance(answer, OSError):
                raise answer
        return {address: answer for address, answer in answers.items() if not isinstance(answer, OSError)}

    def budget(self, total: int | Budget | None) -> Budget:
        """Return that of the worker with the least room."""
        workers = self._present_workers()
        sharers = max(Counter(worker["host"] for worker in workers).values())
        try:
            budgets = self._ask_all(_own_budget, total, sharers).values()
        except ImportError as error:
            raise ClusterError(f"The workers need Voxelith with its extras zarr and dask: {error}.") from error
        if not budgets:
            raise ClusterError("Every worker left the cluster before the work began.")
        budget: Budget = min(budgets, key=lambda budget: budget.working)
        limits = [int(_WORKER_SHARE * worker["memory_limit"]) for worker in workers if worker["memory_limit"]]
        return budget if total else replace(budget, total=min([budget.total, *limits]))

    def check_shared(self, path: Path) -> None:
        """Refuse a path that a worker cannot see. Those that join later check it before each tile."""
        self._shared_paths.append(path)
        for address in (address for address, exists in self._ask_all(Path.exists, path).items() if not exists):
            raise _unseen(address, path)

    def runner(self, job: Job, stores: Mapping[str, Store]) -> TileRunner:
        client, name = self._client, secrets.token_hex(16)
        with warnings.catch_warnings(action="ignore"):  # of a large task. Unlike scattered data, it survives a death.
            shared = client.submit(pickle.loads, pickle.dumps((job, stores)), key=f"job-{name}")

        def run(number: int, tiles: Sequence[Index], progress: Progress) -> None:
            def submit(index: Index, worker: str | None) -> Any:
                # Left to itself, the scheduler would pile the tiles on the workers that hold the job already.
                place = {"workers": [worker], "allow_other_workers": True} if worker else {}
                task = partial(_compute, number, self._threads, tuple(self._shared_paths), index)
                return client.submit(task, shared, key=(f"stage{number}-{name}", *index), **place)

            try:
                for done in self._finish(tiles, submit):
                    progress(done / len(tiles))
                while any(client.run(_is_busy, name, on_error="ignore").values()):
                    time.sleep(_POLL_SECONDS / 10)
            except distributed.KilledWorker as error:
                raise ClusterError(
                    "Several workers died on one tile. --memory may be above their own memory limit."
                ) from error
            except (distributed.CancelledError, OSError) as error:
                raise ClusterError(f"The scheduler was lost, or gave up the work: {error}") from error

        return run

    def _finish(self, tiles: Sequence[Index], submit: Callable[[Index, str | None], Any]) -> Iterator[int]:
        """Keep every worker supplied with tiles, and yield the number that are done at least once a second."""
        finished: SimpleQueue[Any] = SimpleQueue()
        running: dict[Any, str | None] = {}  # The worker that each future was meant for.
        waiting, done, staffed = iter(tiles), 0, time.monotonic()
        try:
            while done < len(tiles):
                if workers := list(self._client.nthreads()):
                    staffed = time.monotonic()
                elif time.monotonic() - staffed > _PATIENCE_SECONDS:
                    raise ClusterError(f"The cluster has had no worker for {_PATIENCE_SECONDS} s.")
                for worker, index in zip(_vacancies(workers, Counter(running.values())), waiting, strict=False):
                    running[future := submit(index, worker)] = worker
                    future.add_done_callback(finished.put)
                with suppress(Empty):
                    (future := finished.get(timeout=_POLL_SECONDS)).result()
                    del running[future]
                    future.release()  # Or it would be computed again if its worker died.
                    done += 1
                yield done
        finally:
            for future in running:
                future.release()


def _vacancies(workers: Sequence[str], loads: Counter[str | None]) -> list[str | None]:
    """List a worker for each further tile that can be submitted, the idle ones first.

    With no workers, tiles go to None, which is any worker, so that an adaptive cluster sees that it is needed.
    """
    anyone: Sequence[str | None] = workers or [None]
    return [worker for load in range(_TILES_IN_FLIGHT) for worker in anyone if loads[worker] <= load]


def _unseen(address: str, path: Path) -> ClusterError:
    return ClusterError(f"The worker at {address} cannot see {str(path)!r}. All must share it at that path.")


def _own_budget(total: int | Budget | None, sharers: int) -> Budget:
    import zarr  # noqa: F401  # It counts.

    return replace(Budget.now(total, sharers), resident=None)


def _is_busy(name: str, dask_worker: Any) -> bool:
    """Tell whether a worker is in one of the job's tasks.

    A task that has begun runs to its end, and must not write once the output has moved on.
    """
    return any(name in str(task.key) for task in dask_worker.state.executing)


def _compute(
    number: int, threads: int | None, paths: Sequence[Path], index: Index, shared: tuple[Job, Mapping[str, Store]]
) -> None:
    for path in (path for path in paths if not path.exists()):  # Zarr would read a missing input as zeros.
        raise _unseen(distributed.get_worker().address, path)
    compute_tile(shared[0], number, index, shared[1], threads)


@contextmanager
def _keeping_environment() -> Iterator[None]:
    """Dask sets OMP_NUM_THREADS=1 in this process for its children's sake, which would slow all later work here."""
    before = dict(os.environ)
    try:
        yield
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)


@contextmanager
def connect(scheduler: Any, workers: int | None, threads: int | None, scratch: Scratch) -> Iterator[Cluster]:
    """Connect to a scheduler's address or a client, or else to so many new processes on this machine."""
    with ExitStack() as stack:
        if workers:
            stack.enter_context(_keeping_environment())
            stack.enter_context(dask.config.set(temporary_directory=str(scratch.folder())))
            local = distributed.LocalCluster(
                n_workers=workers,
                threads_per_worker=threads or max(default_threads() // workers, 1),
                memory_limit=0,
                dashboard_address="127.0.0.1:0",
                scheduler_kwargs={"dashboard": False},
                silence_logs=logging.CRITICAL,
            )
            scheduler = stack.enter_context(local)
        if not isinstance(scheduler, distributed.Client):
            try:
                scheduler = stack.enter_context(distributed.Client(scheduler, set_as_default=False))
            except (OSError, ValueError, TypeError) as error:
                raise ClusterError(f"Cannot reach the scheduler {scheduler!r}: {error}") from error
        try:
            yield Cluster(scheduler, threads, may_grow=not workers)
        except BaseException:
            for nanny in local.workers.values() if workers else ():  # They would finish their tiles first.
                nanny.status = distributed.Status.closing_gracefully
                with suppress(AttributeError, OSError):
                    os.kill(nanny.pid, signal.SIGTERM)
            raise
