"""Reload and launch each kernel."""

import contextlib
import os
from collections.abc import Iterable
from dataclasses import replace
from functools import partial

from cachedoctor.cache import inventory
from cachedoctor.cache.roots import Tree
from cachedoctor.commands.arguments import Paths, StrPath, find_trees, roots_of
from cachedoctor.commands.listing import matches
from cachedoctor.commands.results import Verification
from cachedoctor.commands.survey import in_order, problems_of
from cachedoctor.errors import CacheDoctorError
from cachedoctor.host import hook_settings, limits
from cachedoctor.host.interpreter import Interpreter
from cachedoctor.host.parallel import Pool, Progress, cores
from cachedoctor.launch import prepare
from cachedoctor.launch.launcher import Launcher
from cachedoctor.launch.prepare import Candidate
from cachedoctor.launch.reload import reload_all
from cachedoctor.model.finding import Context, Finding, finding, gather, guarded

TIMEOUT = 5.0


def verify(
    paths: Paths = None,
    *,
    deep: bool = False,
    no_launch: bool = False,
    kernel: str | Iterable[str] = (),
    device: int = 0,
    timeout: float = TIMEOUT,
    for_root: StrPath | None = None,
    missing_ok: bool = False,
    python: StrPath | None = None,
    jobs: int | None = None,
    progress: Progress | None = None,
) -> Verification:
    """Check, reload and launch the kernels under `paths`. This runs code from the cache."""
    if device < 0 or not 0 < timeout < 1e6:
        raise CacheDoctorError("--device takes a number from 0, and --timeout seconds above 0.")
    pool, job = Pool(jobs, progress), Interpreter(python)
    patterns = [kernel] if isinstance(kernel, str) else list(kernel)
    trees = find_trees(paths, for_root, missing_ok)
    devices: list[str] = []
    with contextlib.ExitStack() as stack:
        launchers: dict[str, Launcher] = {}

        def launcher(backend: str) -> Launcher:
            if backend not in launchers:
                libraries = _torch_libraries(job) if backend == "hip" else None
                launchers[backend] = Launcher(backend, device, timeout, libraries)
                stack.callback(launchers[backend].close)
            return launchers[backend]

        if not no_launch and any(root.entries for root in roots_of(trees)):
            launcher("cuda")
        candidates, found = _collect(trees, deep, pool)
        candidates = [c for c in candidates if matches(c.verdict.name, patterns or ["*"])]
        if patterns and not candidates:
            raise CacheDoctorError(
                f"No kernel matches {', '.join(patterns)}. `cachedoctor list` shows the names."
            )
        found += reload_all(candidates, job, pool)
        ready = [candidate for candidate in candidates if candidate.job]
        on_gpu = [c for c in ready if c.job and c.job.backend != "cpu"]
        if no_launch:
            for candidate in ready:
                candidate.verdict = replace(candidate.verdict, detail="Not launched: --no-launch.")
        else:
            backends = sorted({c.job.backend for c in on_gpu if c.job})
            devices = _launch_on_gpus(
                on_gpu, {name: launcher(name) for name in {*backends, "cuda"} if backends}, pool
            )
            _launch_on_cpu(
                [c for c in ready if c.job and c.job.backend == "cpu"], job, timeout, pool
            )
    verdicts = sorted(
        (candidate.verdict for candidate in candidates), key=lambda v: (v.path, v.name)
    )
    found += [
        finding("kernel-failed", v.path, f"{v.name}: {v.detail}")
        for v in verdicts
        if v.status == "failed"
    ]
    if verdicts and all(verdict.other_device for verdict in verdicts):
        message = "Every kernel is for another device."
        found.append(finding("cache-fit", trees[0].path, message, severity="error"))
    return Verification(verdicts, in_order(found), devices)


def _collect(trees: list[Tree], deep: bool, pool: Pool) -> tuple[list[Candidate], list[Finding]]:
    candidates: list[Candidate] = []
    found = problems_of(trees)
    for root in roots_of(trees):
        context = Context(
            limits.probe(root.folder), remote_manager=hook_settings.remote_manager_is_on()
        )
        read = guarded(partial(prepare.from_entry, root, context, deep))
        candidates += gather(pool.map("Checking", read, root.entries), found)
        items = gather(map(guarded(partial(inventory.folder_items, root)), root.folders), found)
        cpp = {
            item.path: item for item in inventory.with_cpp_names(items) if item.kind == "cpp-kernel"
        }
        candidates += gather(map(guarded(partial(_from_cpp, cpp)), cpp), found)
    return candidates, found


def _from_cpp(items: dict[str, inventory.Item], path: str) -> list[Candidate]:
    return [prepare.from_cpp_kernel(items[path])]


def _torch_libraries(job: Interpreter) -> str | None:
    folder = job.python.torch_folder
    return os.path.join(folder, "lib") if folder else None


def _launch_on_gpus(
    candidates: list[Candidate], launchers: dict[str, Launcher], pool: Pool
) -> list[str]:
    greetings = {name: launchers[name].greeting() for name in sorted(launchers)}
    devices = [greeting["device"] for greeting in greetings.values() if "device" in greeting]
    if candidates and not devices:
        why = "; ".join(greeting["error"] for greeting in greetings.values())
        raise CacheDoctorError(
            f"There are GPU kernels and no usable GPU ({why}). Run where the jobs run, or pass "
            "--no-launch for the other checks."
        )
    for done, candidate in enumerate(candidates, 1):
        assert candidate.job is not None
        backend = candidate.job.backend
        if "error" in greetings[backend]:
            detail = f"No {backend} device: {greetings[backend]['error']}."
            candidate.verdict = replace(
                candidate.verdict, status="skipped", detail=detail, other_device=True
            )
        else:
            candidate.verdict = launchers[backend].run(candidate.verdict, candidate.job)
        pool.report("Launching", done, len(candidates))
    return devices


def _launch_on_cpu(
    candidates: list[Candidate], job: Interpreter, timeout: float, pool: Pool
) -> None:
    libraries = _torch_libraries(job) if candidates else None
    width = min(pool.jobs or cores(), 8)
    # A few workers start ahead of their turn, since starting takes longer than a kernel.
    for start in range(0, len(candidates), width):
        with contextlib.ExitStack() as stack:
            batch = [
                (
                    candidate,
                    stack.enter_context(contextlib.closing(Launcher("cpu", 0, timeout, libraries))),
                )
                for candidate in candidates[start : start + width]
            ]
            for done, (candidate, launcher) in enumerate(batch, start + 1):
                assert candidate.job is not None
                candidate.verdict = launcher.run(candidate.verdict, candidate.job)
                pool.report("Launching on the CPU", done, len(candidates))
