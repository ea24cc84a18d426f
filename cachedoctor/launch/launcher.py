"""Handing launch specs to a worker, and replacing it after a fault or a hang."""

import os
import sys
from dataclasses import replace
from typing import Any

from cachedoctor.core.launch import LaunchSpec, Verdict
from cachedoctor.errors import CacheDoctorError
from cachedoctor.system.child import STARTUP, Guest, JsonChild, WorkerDiedError
from cachedoctor.system.pool import Pool, cores

_PACKAGE_HOME = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
_BOOT = "import sys; sys.path.append(sys.argv[3]); import cachedoctor.launch.worker as w; w.main()"


_REPLY_FIELDS = ("status", "detail", "compared", "other_device")


class Launcher:
    """A back end's worker. It starts at once, so its driver comes up while files are checked."""

    def __init__(
        self,
        backend: str,
        device: int,
        timeout: float,
        libraries: str | None = None,
        builds: str | None = None,
        guest: Guest | None = None,
    ) -> None:
        """`builds` is a folder for the driver's cache. The user's own is never used."""
        python = [sys.executable, "-I", "-S"]
        self._command = [*python, "-c", _BOOT, backend, str(device), _PACKAGE_HOME]
        self._env = {**os.environ, "CUDA_CACHE_DISABLE": "0" if builds else "1"}
        if builds:
            self._env["CUDA_CACHE_PATH"] = builds
        if libraries:
            known = self._env.get("LD_LIBRARY_PATH")
            self._env["LD_LIBRARY_PATH"] = known + os.pathsep + libraries if known else libraries
        self._timeout = timeout
        self._guest = guest
        self._process: JsonChild | None = JsonChild(self._command, self._env, self._guest)
        self._greeting: dict[str, Any] | None = None

    def greeting(self) -> dict[str, Any]:
        """The worker's `device`, or the `error` that kept its driver from starting."""
        if self._process is None:
            self._process, self._greeting = JsonChild(self._command, self._env, self._guest), None
        if self._greeting is None:
            try:
                self._greeting = self._process.receive(STARTUP)
            except WorkerDiedError as error:
                self._greeting = {"error": f"the driver's start {error}"}
        return self._greeting

    def build_ahead(self, paths: list[str], pool: Pool) -> None:
        """Have the driver build PTX files on all cores. If that fails, it builds each in turn."""
        assert self._process is not None
        self._process.send(
            {"build": list(map(self._as_seen, paths)), "threads": pool.jobs or cores()}
        )
        try:
            for done in range(1, len(paths) + 1):
                self._process.receive(STARTUP)
                pool.report("Building PTX", done, len(paths))
        except WorkerDiedError:
            self.close()

    def run(self, verdict: Verdict, spec: LaunchSpec) -> Verdict:
        if "error" in (greeting := self.greeting()):
            raise CacheDoctorError(
                f"A worker could not be started: {greeting['error']}. Check the device."
            )
        assert self._process is not None
        files = {name: getattr(spec, name) for name in ("binary", "ptx", "launcher")}
        self._process.send(
            vars(spec) | {n: self._as_seen(path) for n, path in files.items() if path}
        )
        stage = "loading"
        try:
            while True:
                reply = self._process.receive(self._time_for(stage))
                if "stage" not in reply:
                    break
                stage = reply["stage"]
        except WorkerDiedError as error:
            reply = {**_after_loss(stage, str(error)), "spoiled": True}
        if reply.pop("spoiled", False):
            self.close()
        # The code under test can write replies too.
        return replace(verdict, **{name: reply[name] for name in _REPLY_FIELDS if name in reply})

    def _as_seen(self, path: str) -> str:
        if self._guest is None:
            return path
        return os.path.join(os.curdir, os.path.relpath(path, self._guest.folder))

    def _time_for(self, stage: str) -> float:
        if stage in ("loading", "building"):
            return max(STARTUP, self._timeout)
        return self._timeout

    def close(self) -> None:
        if self._process is not None:
            self._process.close()
            self._process = None


def _after_loss(stage: str, how: str) -> dict[str, str]:
    if stage == "loading":
        return {"status": "failed", "detail": f"Loading it {how}."}
    if stage == "running":
        return {"status": "inconclusive", "detail": f"On made-up arguments it {how}."}
    return {"status": "launched", "detail": f"Not compared: the comparison {how}."}
