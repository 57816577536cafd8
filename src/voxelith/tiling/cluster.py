"""Spreads each stage's tiles over `dask.distributed`. Workers read and write the files themselves.

A tile can be computed twice without harm, so the scheduler may repeat those of a worker that dies.
"""

import logging
import os
import pickle
import secrets
import signal
import time
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any

import dask.config
import distributed

from voxelith.cpu import default_threads
from voxelith.errors import ClusterError
from voxelith.runtime import Progress
from voxelith.runtime.budget import Budget
from voxelith.storage.boxes import Index
from voxelith.storage.scratch import Scratch
from voxelith.tiling.running import Runner
from voxelith.tiling.stage import Job, Store
from voxelith.tiling.workers import compute_tile

_TILES_IN_FLIGHT = 2  # for each worker
_WORKER_SHARE = 0.7  # of its memory limit. Dask pauses a worker at 0.8.
_PATIENCE_SECONDS, _POLL_SECONDS = 120, 0.5


class Cluster:
    def __init__(self, client: Any, threads: int | None) -> None:
        self._client, self._threads = client, threads
        try:
            client.wait_for_workers(1, _PATIENCE_SECONDS)
        except TimeoutError as error:
            raise ClusterError(f"The scheduler at {client.scheduler.address} has no workers.") from error
        self._workers = list(client.scheduler_info(n_workers=-1)["workers"].values())
        self.size, self.threads = len(self._workers), threads or max(worker["nthreads"] for worker in self._workers)

    def budget(self, total: int | None) -> Budget:
        """That of the worker with the least room."""
        sharers = max(Counter(worker["host"] for worker in self._workers).values())
        try:
            budgets = self._client.run(_own_budget, total, sharers).values()
        except ImportError as error:
            raise ClusterError(f"The workers need Voxelith with its extras zarr and dask: {error}.") from error
        budget: Budget = min(budgets, key=lambda budget: budget.working)
        limits = [int(_WORKER_SHARE * worker["memory_limit"]) for worker in self._workers if worker["memory_limit"]]
        return budget if total else replace(budget, total=min([budget.total, *limits]))

    def check_shared(self, path: Path) -> None:
        for address in (address for address, exists in self._client.run(Path.exists, path).items() if not exists):
            raise ClusterError(f"The worker at {address} cannot see {str(path)!r}. All must share it at that path.")

    def runner(self, job: Job, stores: Mapping[str, Store]) -> Runner:
        client, name = self._client, secrets.token_hex(16)
        with warnings.catch_warnings(action="ignore"):  # of a large task. Unlike scattered data, it survives a death.
            shared = client.submit(pickle.loads, pickle.dumps((job, stores)), key=f"job-{name}")

        def run(number: int, tiles: Sequence[Index], progress: Progress) -> None:
            task = partial(_compute, number, self._threads)
            waiting = (client.submit(partial(task, i), shared, key=(f"stage{number}-{name}", *i)) for i in tiles)
            try:
                for done in self._finish(waiting):
                    progress(done / len(tiles))
                while any(client.run(_is_busy, name, on_error="ignore").values()):
                    time.sleep(_POLL_SECONDS / 10)
            except distributed.KilledWorker as error:
                raise ClusterError("Several workers died on one tile. Is the budget above their limit?") from error
            except (distributed.CancelledError, OSError) as error:
                raise ClusterError(f"The scheduler was lost, or gave up the work: {error}") from error

        return run

    def _finish(self, waiting: Iterator[Any]) -> Iterator[int]:
        """Yields the number that are done, at least once a second."""
        finished: SimpleQueue[Any] = SimpleQueue()
        running: set[Any] = set()
        done, staffed = 0, time.monotonic()
        try:
            while True:
                for future in islice(waiting, _TILES_IN_FLIGHT * self.size - len(running)):
                    running.add(future)
                    future.add_done_callback(finished.put)
                if not running:
                    return
                with suppress(Empty):
                    (future := finished.get(timeout=_POLL_SECONDS)).result()
                    running.remove(future)
                    future.release()  # Or it would be computed again if its worker died.
                    done += 1
                if self._client.nthreads():
                    staffed = time.monotonic()
                elif time.monotonic() - staffed > _PATIENCE_SECONDS:
                    raise ClusterError(f"The cluster has had no worker for {_PATIENCE_SECONDS} s.")
                yield done
        finally:
            for future in running:
                future.release()


def _own_budget(total: int | None, sharers: int) -> Budget:
    import zarr  # noqa: F401  # It counts.

    return replace(Budget.now(total, sharers), resident=None)


def _is_busy(name: str, dask_worker: Any) -> bool:
    """A task that has begun runs to its end, and must not write once the output has moved on."""
    return any(name in str(task.key) for task in dask_worker.state.executing)


def _compute(number: int, threads: int | None, index: Index, shared: tuple[Job, Mapping[str, Store]]) -> None:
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
    """To a scheduler's address or a client, or else to so many new processes here."""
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
            yield Cluster(scheduler, threads)
        except BaseException:
            for nanny in local.workers.values() if workers else ():  # They would finish their tiles first.
                nanny.status = distributed.Status.closing_gracefully
                with suppress(AttributeError, OSError):
                    os.kill(nanny.pid, signal.SIGTERM)
            raise
