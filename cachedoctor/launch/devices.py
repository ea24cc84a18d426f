"""Sending each kernel to a worker for its back end."""

import contextlib
import os
from dataclasses import replace

from cachedoctor.core.launch import Candidate, LaunchSpec, Verdict
from cachedoctor.errors import CacheDoctorError
from cachedoctor.launch.launcher import Launcher
from cachedoctor.system.child import Guest
from cachedoctor.system.interpreter import Interpreter
from cachedoctor.system.pool import Pool, cores

_Ready = tuple[Verdict, LaunchSpec]


class Devices:
    def __init__(
        self,
        interpreter: Interpreter,
        device: int,
        timeout: float,
        builds: str | None,
        guest: Guest | None = None,
    ) -> None:
        """`builds` is a scratch folder, if kernels are to be compared with their PTX."""
        self._builds = builds
        self._guest = guest
        self._interpreter = interpreter
        self._device = device
        self._timeout = timeout
        self._launchers: dict[str, Launcher] = {}
        self.names: list[str] = []
        """Those of the GPUs that were used."""

    def start_early(self) -> None:
        """Let the driver come up while files are being checked."""
        self._launcher("cuda")

    def close(self) -> None:
        for launcher in self._launchers.values():
            launcher.close()

    def launch(self, candidates: list[Candidate], pool: Pool) -> list[Verdict]:
        ended = [each.verdict for each in candidates if each.spec is None]
        ready = [(each.verdict, each.spec) for each in candidates if each.spec is not None]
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
        """As in Triton, ROCm from pip's `rocm_sdk` comes before the one that torch brings."""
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
