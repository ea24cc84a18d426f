"""Sending each kernel to a worker for its back end, and replacing a worker that faults or hangs."""

from __future__ import annotations

import contextlib
import os
import sys
from dataclasses import replace
from typing import Any

from cachedoctor.core.launch import Candidate, LaunchSpec, Verdict
from cachedoctor.errors import CacheDoctorError
from cachedoctor.system.child import STARTUP, Guest, JsonChild, WorkerDiedError
from cachedoctor.system.interpreter import Interpreter
from cachedoctor.system.pool import Pool, cores

_Ready = tuple[Verdict, LaunchSpec]
_PACKAGE_HOME = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
_BOOT = "import sys; sys.path.append(sys.argv[3]); import cachedoctor.launch.worker as w; w.main()"


_REPLY_FIELDS = ("status", "detail", "compared", "other_device")


class Devices:
    def __init__(
        self,
        interpreter: Interpreter,
        device: int,
        timeout: float,
        builds: str | None,
        guest: Guest | None = None,
    ) -> None:
        """Set up the launches on one device.

        `builds` is a scratch folder, if kernels are to be compared with their PTX.
        """
        self._builds = builds
        self._guest = guest
        self._interpreter = interpreter
        self._device = device
        self._timeout = timeout
        self._launchers: dict[str, Launcher] = {}
        self.names: list[str] = []
        """The names of the GPUs that were used."""

    def start_early(self) -> None:
        """Let the driver come up while files are being checked."""
        self._launcher("cuda")

    def close(self) -> None:
        for launcher in self._launchers.values():
            launcher.close()

    def launch(self, candidates: list[Candidate], pool: Pool) -> list[Verdict]:
        ended = [candidate.verdict for candidate in candidates if candidate.spec is None]
        ready = [
            (candidate.verdict, candidate.spec)
            for candidate in candidates
            if candidate.spec is not None
        ]
        on_cpu = [(verdict, spec) for verdict, spec in ready if spec.backend == "cpu"]
        on_gpu = [(verdict, spec) for verdict, spec in ready if spec.backend != "cpu"]
        return ended + self._launch_on_gpus(on_gpu, pool) + self._launch_on_cpu(on_cpu, pool)

    def _launcher(self, backend: str) -> Launcher:
        if backend not in self._launchers:
            libraries = self._hip_libraries() if backend == "hip" else None
            self._launchers[backend] = Launcher(
                backend, self._device, self._timeout, libraries, self._builds, self._guest
            )
        return self._launchers[backend]

    def _hip_libraries(self) -> str:
        """Return the search path for HIP's libraries.

        As in Triton, ROCm from pip's `rocm_sdk` comes before the one that torch brings.
        """
        answer = self._interpreter.ask("describe.py", "rocm_sdk")
        folders = [answer if isinstance(answer, str) else None, self._torch_libraries()]
        return os.pathsep.join(filter(None, folders))

    def _torch_libraries(self) -> str | None:
        folder = self._interpreter.python.torch_folder
        if folder is None:
            return None
        # conda's torch has links here, and its libraries find theirs from where they really lie.
        libraries = os.path.join(folder, "lib")
        real = os.path.dirname(os.path.realpath(os.path.join(libraries, "libtorch_cpu.so")))
        return os.pathsep.join(dict.fromkeys([real, libraries]))

    def _launch_on_gpus(self, ready: list[_Ready], pool: Pool) -> list[Verdict]:
        if not ready:
            return []
        backends = sorted({"cuda", *(spec.backend for _, spec in ready)})
        launchers = {backend: self._launcher(backend) for backend in backends}
        greetings = {backend: launcher.greeting() for backend, launcher in launchers.items()}
        self.names = [greeting["device"] for greeting in greetings.values() if "device" in greeting]
        if not self.names:
            why = "; ".join(greeting["error"] for greeting in greetings.values())
            raise CacheDoctorError(
                f"There are GPU kernels and no usable GPU ({why}). Run where the jobs run, or "
                "pass --no-launch for the other checks."
            )
        here = (spec for _, spec in ready if spec.arch == greetings["cuda"].get("arch"))
        if self._builds and (sources := [spec.ptx for spec in here if spec.ptx]):
            launchers["cuda"].build_ahead(sources, pool)
        verdicts = []
        for verdict, spec in ready:
            if error := greetings[spec.backend].get("error"):
                skipped = verdict.ended("skipped", f"No {spec.backend} device: {error}.")
                verdicts.append(replace(skipped, other_device=True))
            else:
                verdicts.append(launchers[spec.backend].run(verdict, spec))
            pool.report("Launching", len(verdicts), len(ready))
        return verdicts

    def _launch_on_cpu(self, ready: list[_Ready], pool: Pool) -> list[Verdict]:
        libraries = self._torch_libraries() if ready else None
        width = min(pool.jobs or cores(), 8)
        verdicts = []
        # A few workers start ahead of their turn, since starting takes longer than a kernel.
        for start in range(0, len(ready), width):
            batch = ready[start : start + width]
            with contextlib.ExitStack() as stack:
                launchers = []
                for _ in batch:
                    launchers.append(
                        Launcher("cpu", 0, self._timeout, libraries, guest=self._guest)
                    )
                    stack.callback(launchers[-1].close)
                for launcher, (verdict, spec) in zip(launchers, batch, strict=True):
                    verdicts.append(launcher.run(verdict, spec))
                    pool.report("Launching on the CPU", len(verdicts), len(ready))
        return verdicts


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
        """Start the worker.

        `builds` is a folder for the driver's cache. The user's own is never used.
        """
        python = [sys.executable, "-I", "-S"]
        self._command = [*python, "-c", _BOOT, backend, str(device), _PACKAGE_HOME]
        self._env = {**os.environ, "CUDA_CACHE_DISABLE": "0" if builds else "1"}
        # Otherwise the driver reads a kernel only when it is asked for by name.
        self._env["CUDA_MODULE_LOADING"] = "EAGER"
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
        """Return the worker's `device`, or the `error` that kept its driver from starting."""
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
