"""For `verify`: checking an entry, having the job's Triton reload it, and its launch spec."""

import os
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from cachedoctor.core import signatures
from cachedoctor.core.finding import Finding, finding
from cachedoctor.core.launch import DESCRIPTOR, LAUNCHABLE, Candidate, LaunchSpec, Status, Verdict
from cachedoctor.core.model import ScannedDirectory
from cachedoctor.formats.elf import Elf
from cachedoctor.kinds.triton import checks, damage
from cachedoctor.kinds.triton.keydir import Kernel, KeyDirectory
from cachedoctor.kinds.triton.layout import same_triton
from cachedoctor.system import files, hook_settings, paths
from cachedoctor.system.child import STARTUP, Guest, JsonChild, WorkerDiedError
from cachedoctor.system.interpreter import SCRIPTS, Interpreter
from cachedoctor.system.pool import Pool

_MAX_PARAMETER = 1 << 15


class ReloadRequest(NamedTuple):
    version: str
    root: str
    hash: str
    file: str
    backend: str
    needs_hook: bool


def candidates(
    directory: ScannedDirectory, key_dir: KeyDirectory, *, compare: bool
) -> Iterator[Candidate]:
    if obstacles := checks.check_obstacles(key_dir):
        first = obstacles[0]
        detail = f"{os.path.basename(first.path)}: {first.message}"
        name = key_dir.kernels[0].name if key_dir.kernels else key_dir.key
        yield Candidate(Verdict(key_dir.path, name, _status_for(first), detail))
        return
    for kernel in key_dir.compiled:
        yield _candidate(directory, key_dir, kernel, compare=compare)


def _status_for(found: Finding) -> Status:
    return "failed" if found.severity == "error" else "skipped"


def _candidate(
    directory: ScannedDirectory, key_dir: KeyDirectory, kernel: Kernel, *, compare: bool
) -> Candidate:
    verdict = Verdict(key_dir.path, kernel.name, "checked", target=kernel.target)
    failure = damage.check_files(key_dir, kernel, deep=True)
    if failure is None:
        found = damage.check_manifest(directory.root, key_dir, kernel, directory.job_folder)
        failure = next((finding for finding in found if finding.severity == "error"), None)
    if failure:
        status, detail = _status_for(failure), f"{failure.rule}: {failure.message}"
        return Candidate(verdict.ended(status, detail, "fix" if failure.fixable else None))
    if not (kernel.is_known and kernel.backend in LAUNCHABLE):
        return Candidate(verdict.ended("checked", "There is no launcher for its back end."))
    try:
        spec = _spec(key_dir, kernel, compare=compare)
    except (ValueError, TypeError, KeyError) as error:
        detail = f"metadata-corrupt: Its launch settings make no sense ({error})."
        return Candidate(verdict.ended("failed", detail, "prune"))
    return Candidate(verdict, spec, _reload_request(directory, key_dir, kernel))


def _reload_request(
    directory: ScannedDirectory, key_dir: KeyDirectory, kernel: Kernel
) -> ReloadRequest | None:
    manifest = kernel.manifests[0]
    if manifest.is_list or "hash" not in kernel.metadata:
        return None
    # Stock Triton follows the manifest's paths, which are right only where jobs run.
    is_at_job_path = directory.root.job_path == paths.display_path(directory.root.path)
    is_direct = all(os.path.isabs(folder) and os.path.isdir(folder) for folder in manifest.folders)
    return ReloadRequest(
        version=key_dir.version(kernel),
        root=os.path.dirname(key_dir.path),
        hash=kernel.metadata["hash"],
        file=kernel.stem + ".json",
        backend=kernel.backend,
        needs_hook=kernel.needs_hook or not (is_at_job_path and is_direct),
    )


def _member_path(key_dir: KeyDirectory, kernel: Kernel, *suffixes: str) -> str | None:
    """Return the path of the first member that has one of the suffixes and exists."""
    for name in map(kernel.member, suffixes):
        if name is not None and name in key_dir.listing.files:
            return key_dir.listing.child(name)
    return None


def _spec(key_dir: KeyDirectory, kernel: Kernel, *, compare: bool) -> LaunchSpec:
    assert kernel.binary_file is not None
    binary = key_dir.listing.child(kernel.binary_file)
    spec = LaunchSpec(kernel.backend, binary, kernel.name, kernel.arch)
    ir = _member_path(key_dir, kernel, ".ttir", ".glir", ".source")
    types = signatures.from_ir(files.read_text(ir)) if ir else None
    if kernel.backend == "cpu":
        _fill_for_cpu(spec, key_dir, types)
    else:
        _fill_parameters(spec, kernel, types)
        _fill_launch_settings(spec, kernel)
        spec.compare, spec.ptx = compare, _member_path(key_dir, kernel, ".ptx")
    return spec


def _fill_for_cpu(spec: LaunchSpec, key_dir: KeyDirectory, types: list[str] | None) -> None:
    spec.triton_cpu, spec.types = True, types or []
    if types is None:
        spec.unlaunchable = "Without its IR, its parameters are unknown."
    beside = [name for name in key_dir.loose if "launcher" in name and name.endswith(".so")]
    spec.launcher = key_dir.listing.child(beside[0]) if beside else None


def _fill_parameters(spec: LaunchSpec, kernel: Kernel, types: list[str] | None) -> None:
    metadata = kernel.metadata
    read_slots = signatures.from_cubin if kernel.backend == "cuda" else signatures.from_hsaco
    slots = read_slots(Elf(files.read(spec.binary, files.MAX_BINARY)), kernel.name)
    scratch = [metadata.get(f"{kind}_scratch_size") for kind in ("global", "profile")]
    hidden = 2 if scratch[1] is not None else int(scratch[0] is not None)
    spec.types = signatures.reconcile(types, slots, hidden)
    spec.sizes = [slot.size for slot in slots] or [signatures.size_of(kind) for kind in spec.types]
    spec.scratch = max(_count(size or 0) for size in scratch)
    spec.descriptors = [dict(meta) for meta in metadata.get("tensordesc_meta") or () if meta]
    has_im2col = any(descriptor.get("is_im2col") for descriptor in spec.descriptors)
    if has_im2col or spec.types.count(DESCRIPTOR) > len(spec.descriptors):
        spec.unlaunchable = "It takes a tensor descriptor that cannot be built from the entry."
    elif max(spec.sizes, default=0) > _MAX_PARAMETER:
        raise ValueError("a parameter is too large")


def _fill_launch_settings(spec: LaunchSpec, kernel: Kernel) -> None:
    metadata = kernel.metadata
    target = metadata.get("target")
    warp = target.get("warp_size", 32) if isinstance(target, dict) else 32
    spec.threads = _count(metadata["num_warps"]) * _count(warp)
    spec.shared = _count(metadata.get("shared", 0))
    if (blocks := _count(metadata.get("num_ctas", 1))) > 1:
        x, y, z = map(_count, metadata.get("cluster_dims") or (blocks, 1, 1))
        spec.cluster = [x, y, z]
    spec.cooperative = bool(metadata.get("launch_cooperative_grid"))
    spec.programmatic = bool(metadata.get("launch_pdl"))


def _count(value: object) -> int:
    if not isinstance(value, int) or not 0 <= value < 1 << 31:
        raise ValueError(f"{str(value)[:40]} is not a count")
    return value


def reload_all(
    candidates: list[Candidate], interpreter: Interpreter, pool: Pool, guest: Guest | None
) -> tuple[list[Candidate], list[Finding]]:
    results = list(candidates)
    requests: dict[int, ReloadRequest] = {i: c.reload for i, c in enumerate(candidates) if c.reload}
    installed = interpreter.python.triton_version if requests else None
    if installed is None:
        return results, []
    chosen = [
        index for index, request in requests.items() if same_triton(request.version, installed)
    ]
    # Before 3.4 a process keeps the first cache manager that it is given.
    for hook in (False, True):
        group = [index for index in chosen if requests[index].needs_hook == hook]
        if group and (
            error := _reload(results, group, _start(interpreter, guest, hook=hook), pool)
        ):
            message = f"No entry was reloaded: its Triton does not import ({error})."
            return results, [
                finding("triton-missing", interpreter.path, message, severity="warning")
            ]
    return results, []


def _start(interpreter: Interpreter, guest: Guest | None, *, hook: bool) -> JsonChild:
    env = hook_settings.own_environment()
    env.pop(hook_settings.VARIABLE, None)
    if hook:
        env[hook_settings.VARIABLE] = hook_settings.MANAGER
        known = env.get("PYTHONPATH", "")
        env["PYTHONPATH"] = hook_settings.with_python_path(hook_settings.FOLDER, known)
    return JsonChild([interpreter.path, os.path.join(SCRIPTS, "reload.py")], env, guest)


def _reload(
    results: list[Candidate], group: list[int], process: JsonChild, pool: Pool
) -> str | None:
    """Reload and replace the candidates at the indexes in `group`.

    Return why the process failed, if it did.
    """
    try:
        if error := process.receive(STARTUP).get("error"):
            return str(error)
        for done, index in enumerate(group, 1):
            verdict, spec, request = results[index]
            process.send(request._asdict())
            reply = process.receive(STARTUP)
            if reply.get("error"):
                detail = f"Triton {request.version} cannot reload it: {reply['error']}"
                verdict, spec = verdict.ended("failed", detail), None
            results[index] = Candidate(replace(verdict, reloaded=reply["tried"]), spec)
            pool.report("Reloading", done, len(group))
    except WorkerDiedError as death:
        return f"it {death}"
    finally:
        process.close()
    return None
