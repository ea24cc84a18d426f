"""Spread per-entry work over processes or threads, whichever the file system rewards."""

import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from cachedoctor.errors import CacheDoctorError
from cachedoctor.system import signals

T = TypeVar("T")
R = TypeVar("R")
Progress = Callable[[str, int, int], None]

_SAMPLE = 4
_WORTH_SPREADING = 0.08
_THREADS = 32
_CHUNK = 128


def cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


@dataclass(frozen=True)
class Pool:
    jobs: int | None = None
    progress: Progress | None = None

    def __post_init__(self) -> None:
        if self.jobs is not None and self.jobs < 1:
            raise CacheDoctorError("--jobs takes a number of 1 or more.")

    def report(self, label: str, done: int, total: int) -> None:
        if self.progress:
            self.progress(label, done, total)

    def map(self, label: str, work: Callable[[T], R], items: Sequence[T]) -> Iterator[R]:
        """Yield `work` of each item, in order.

        `work` may run in a child process, so it must return whatever matters.
        """
        for done, result in enumerate(self._spread(work, items), 1):
            if self.progress:
                self.progress(label, done, len(items))
            yield result

    def _spread(self, work: Callable[[T], R], items: Sequence[T]) -> Iterator[R]:
        if self.jobs == 1:
            yield from map(work, items)
            return
        # Work alone until the rest looks long enough, and see whether the time goes to waiting.
        wall, waited = 0.0, 0
        for done, item in enumerate(items):
            rest = len(items) - done
            if done >= _SAMPLE and wall / done * rest > _WORTH_SPREADING:
                # By count, since one item may have waited for a core and not for the disk.
                if 2 * waited > done or not _can_fork():
                    yield from _in_threads(work, items[done:], self.jobs or _THREADS)
                    return
                if (processes := min(self.jobs or cores(), _THREADS, rest)) > 1:
                    yield from _in_processes(work, items[done:], processes)
                    return
            started, cpu = time.perf_counter(), time.thread_time()
            result = work(item)
            took = time.perf_counter() - started
            wall += took
            waited += took > 2 * (time.thread_time() - cpu)
            yield result


def _can_fork() -> bool:
    return sys.platform == "linux" and threading.active_count() == 1


def _chunks(items: Sequence[T], workers: int) -> list[Sequence[T]]:
    step = max(1, min(_CHUNK, len(items) // (workers * 8)))
    return [items[start : start + step] for start in range(0, len(items), step)]


def _in_threads(work: Callable[[T], R], items: Sequence[T], workers: int) -> Iterator[R]:
    from concurrent.futures import ThreadPoolExecutor

    stop = threading.Event()

    def run(chunk: Sequence[T]) -> list[R]:
        return [work(item) for item in chunk if not stop.is_set()]

    with ThreadPoolExecutor(workers) as executor:
        try:
            for results in executor.map(run, _chunks(items, workers)):
                yield from results
        finally:
            stop.set()


def _serve(
    work: Callable[[T], R], chunks: list[Sequence[T]], writer: Any, inherited_readers: list[Any]
) -> None:
    """Send the parent each chunk's results, or the exception that ended the work."""
    # The parent gets these too, and ends its children.
    for name in signals.ENDING:
        if callable(signal.getsignal(number := getattr(signal, name))):
            signal.signal(number, signal.SIG_IGN)
    # With the readers closed, a child dies at its next result once the parent is gone.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    for reader in inherited_readers:
        reader.close()
    try:
        for chunk in chunks:
            writer.send([work(item) for item in chunk])
    except Exception as error:
        writer.send(error)


def _in_processes(work: Callable[[T], R], items: Sequence[T], workers: int) -> Iterator[R]:
    import multiprocessing

    context = multiprocessing.get_context("fork")
    chunks = _chunks(items, workers)
    readers: list[Any] = []
    children = []
    try:
        for index in range(workers):
            reader, writer = context.Pipe(duplex=False)
            readers.append(reader)
            share = chunks[index::workers]
            child = context.Process(target=_serve, args=(work, share, writer, readers))
            child.start()
            children.append(child)
            writer.close()
        for index in range(len(chunks)):
            results = readers[index % workers].recv()
            if isinstance(results, Exception):
                raise results
            yield from results
    except EOFError:
        raise CacheDoctorError("A worker process was killed. Try again with --jobs 1.") from None
    finally:
        for child in children:
            child.kill()
            child.join()
        for reader in readers:
            reader.close()
