"""The process that runs code from the cache. It reads specs and writes replies, a line each."""

import contextlib
import ctypes
import json
import os
import queue
import sys
import threading
from collections.abc import Callable
from functools import cached_property
from importlib import import_module
from typing import Any

from cachedoctor import words
from cachedoctor.core.launch import LaunchSpec
from cachedoctor.core.signatures import Slot, reconcile
from cachedoctor.launch import cpu, hip
from cachedoctor.launch import driver as drivers
from cachedoctor.launch.arguments import Arena
from cachedoctor.launch.compare import Comparer, build_ahead
from cachedoctor.launch.cpu import Cpu
from cachedoctor.launch.cuda import Cuda
from cachedoctor.launch.driver import Device, Driver, DriverError, Unavailable
from cachedoctor.launch.hip import Hip
from cachedoctor.system import rights

DRIVERS: dict[str, Callable[[int], Driver]] = {"cuda": Cuda, "hip": Hip, "cpu": Cpu}
_TOO_LARGE = (drivers.OUT_OF_MEMORY, drivers.OUT_OF_RESOURCES, drivers.TOO_MANY_BLOCKS)
# The last four come from descriptor metadata that makes no sense.
_NO_ARGUMENTS = (Unavailable, DriverError, LookupError, TypeError, ValueError, StopIteration)
_NOT_LAUNCHED = "The driver loaded its code. It was not launched, as its arguments are unknown."
_PR_SET_NO_NEW_PRIVS = 38

Reply = dict[str, Any]


def _misfit(spec: LaunchSpec, device: Device) -> Reply | None:
    """Return the reply for a kernel that this device cannot run."""
    if spec.arch and device.arch and spec.arch != device.arch:
        detail = f"Built for {spec.arch}, and the device is {device.arch}."
        return {"status": "skipped", "detail": detail, "other_device": True}
    if spec.shared > device.max_shared:
        need, have = words.size(spec.shared), words.size(device.max_shared)
        detail = f"It needs {need} of shared memory, and the device has {have}."
        return {"status": "skipped", "detail": detail}
    return None


class Worker:
    def __init__(self, driver: Driver, stage: Callable[[str], None]) -> None:
        self.driver, self.stage = driver, stage

    @cached_property
    def arena(self) -> Arena:
        return Arena(self.driver)

    @cached_property
    def comparer(self) -> Comparer | None:
        return Comparer(self.driver, self.arena) if isinstance(self.driver, Cuda) else None

    def run(self, spec: LaunchSpec) -> Reply:
        if misfit := _misfit(spec, self.driver.device):
            return misfit
        try:
            if not spec.symbol and isinstance(self.driver, Cuda):
                self.driver.load_all(spec.binary)
                return {"status": "loaded", "detail": _NOT_LAUNCHED}
            kernel = self.driver.load(spec)
        except drivers.OtherDevice as error:
            return {"status": "skipped", "detail": f"{error}.", "other_device": True}
        except Unavailable as error:
            return {"status": "checked", "detail": f"{error}.", "other_device": False}
        except DriverError as error:
            other = error.code == drivers.NO_BINARY and not spec.arch
            status = "skipped" if other or error.code in _TOO_LARGE else "failed"
            return {"status": status, "detail": f"{error}.", "other_device": other}
        except OSError as error:
            reader = f"user {os.geteuid()}" if sys.platform != "win32" else "the worker"
            detail = f"It runs as {reader}, who could not read the binary: {error}."
            return {"status": "checked", "detail": detail}
        reply = self._launch(kernel, spec)
        if not reply.get("spoiled"):
            self.driver.unload(kernel)
        return reply

    def _launch(self, kernel: Any, spec: LaunchSpec) -> Reply:
        if spec.unlaunchable:
            return {"status": "loaded", "detail": spec.unlaunchable}
        most = self.driver.max_threads(kernel)
        if spec.threads > most:
            detail = f"It needs {spec.threads} threads, and can have {most} here."
            return {"status": "skipped", "detail": detail}
        types = self._parameter_types(kernel, spec)
        try:
            arguments = self.arena.arguments(spec, types)[0]
            self.arena.clear()
        except _NO_ARGUMENTS as error:
            return {"status": "loaded", "detail": f"No arguments could be made: {error}."}
        self.stage("running")
        try:
            self.driver.launch(kernel, spec, arguments)
        except Unavailable as error:
            return {"status": "loaded", "detail": f"{error}."}
        except DriverError as error:
            status = "skipped" if error.code in _TOO_LARGE else "failed"
            return {"status": status, "detail": f"{error}.", "spoiled": True}
        try:
            self.driver.wait()
        except DriverError as error:
            detail = f"It faulted on made-up arguments ({error})."
            return {"status": "inconclusive", "detail": detail, "spoiled": True}
        return self._compare(kernel, spec, types) if spec.compare else {"status": "launched"}

    def _parameter_types(self, kernel: Any, spec: LaunchSpec) -> list[str]:
        """Return the spec's types, or a guess from the driver's sizes where the two disagree."""
        sizes = self.driver.sizes(kernel)
        if sizes is None or sizes == spec.sizes:
            return spec.types
        return reconcile(None, [Slot(size, is_pointer=size == 8) for size in sizes], hidden=0)

    def _compare(self, kernel: Any, spec: LaunchSpec, types: list[str]) -> Reply:
        self.stage("building")
        try:
            if self.comparer is None:
                return {"status": "launched", "detail": "Not compared: only CUDA entries hold PTX."}
            result = self.comparer.compare(kernel, spec, types, self.stage)
        except DriverError as error:
            detail = f"Not compared: it faulted on seeded buffers ({error})."
            return {"status": "launched", "detail": detail, "spoiled": True}
        status = "failed" if result.differs else "launched"
        return {"status": status, "detail": result.detail, "compared": result.compared}


def _give_up_root(backend: str, account: rights.Account) -> None:
    """Give up root, and run as `account`.

    First load what is needed later, since the account may not be able to read it.
    """
    import_module("concurrent.futures.thread")
    for name in {"cpu": cpu.JOB_LIBRARIES, "hip": hip.runtimes()}.get(backend, ()):
        with contextlib.suppress(OSError):
            ctypes.CDLL(name)
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    rights.become(account)


def _restrain() -> None:
    if sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if sys.argv[4:]:
        _give_up_root(sys.argv[1], rights.Account(*json.loads(sys.argv[4])))


def main() -> None:
    # Kernels print, so the replies get a descriptor of their own.
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    _restrain()
    lines: queue.SimpleQueue[str] = queue.SimpleQueue()

    def listen() -> None:
        with contextlib.suppress(OSError):
            for line in sys.stdin:
                lines.put(line)
        # The parent is gone. This ends a kernel that hangs, too.
        os._exit(0)

    def say(reply: Reply) -> None:
        replies.write(json.dumps(reply) + "\n")

    threading.Thread(target=listen, daemon=True).start()
    try:
        driver = DRIVERS[sys.argv[1]](int(sys.argv[2]))
    except (Unavailable, DriverError) as error:
        say({"error": str(error)})
        os._exit(0)
    say({"device": f"{driver.device.name} ({driver.device.arch})", "arch": driver.device.arch})
    runner = Worker(driver, lambda stage: say({"stage": stage}))
    while True:
        request = json.loads(lines.get())
        if "build" not in request:
            say(runner.run(LaunchSpec(**request)))
        elif isinstance(driver, Cuda):
            for _ in build_ahead(driver, request["build"], request["threads"]):
                say({"built": True})
