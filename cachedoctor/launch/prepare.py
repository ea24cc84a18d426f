"""The file checks of `verify`, and from a sound entry to the job that launches it."""

import contextlib
import os
from dataclasses import dataclass
from typing import Any

from cachedoctor.cache import inductor
from cachedoctor.cache.inventory import Item
from cachedoctor.cache.roots import Root
from cachedoctor.checks.entries import check_oddities
from cachedoctor.formats.binaries import binary_problem
from cachedoctor.formats.elf import Elf
from cachedoctor.host import files, paths
from cachedoctor.kinds.inductor import sources
from cachedoctor.kinds.triton import damage
from cachedoctor.kinds.triton.entry import Entry, Kernel, read_entry
from cachedoctor.launch import signatures
from cachedoctor.launch.spec import DESCRIPTOR, LaunchSpec
from cachedoctor.launch.verdict import Status, Verdict
from cachedoctor.model.finding import Context

_MAX_PARAMETER = 1 << 15


@dataclass
class Candidate:
    verdict: Verdict
    """`checked` so far, or final."""
    job: LaunchSpec | None = None
    reload: dict[str, Any] | None = None
    version: str = ""


def from_entry(root: Root, context: Context, compare: bool, path: str) -> list[Candidate]:
    entry = read_entry(path)
    for odd in check_oddities(entry):
        status: Status = "failed" if odd.severity == "error" else "skipped"
        detail = f"{os.path.basename(odd.path)}: {odd.message}"
        name = entry.kernels[0].name if entry.kernels else entry.key
        return [Candidate(Verdict(path, name, status, detail))]
    return [_from_kernel(root, entry, kernel, context, compare) for kernel in entry.compiled]


def _from_kernel(
    root: Root, entry: Entry, kernel: Kernel, context: Context, compare: bool
) -> Candidate:
    target = ":".join(filter(None, kernel.target))
    folder = root.job_place(entry.path)
    fault = damage.check_files(entry, kernel, deep=True)
    if fault is None:
        found = damage.check_manifest(entry, kernel, folder, context)
        fault = next((finding for finding in found if finding.severity == "error"), None)
    if fault:
        detail = f"{fault.rule}: {fault.message}"
        status: Status = "failed" if fault.severity == "error" else "skipped"
        return Candidate(Verdict(entry.path, kernel.name, status, detail, target))
    try:
        job = _job(entry, kernel, compare)
    except (ValueError, TypeError, KeyError) as error:
        detail = f"metadata-corrupt: Its launch settings make no sense ({error})."
        return Candidate(Verdict(entry.path, kernel.name, "failed", detail, target))
    candidate = Candidate(Verdict(entry.path, kernel.name, "checked", "", target), job)
    manifest = kernel.manifests[0]
    if entry.scheme and not manifest.is_list and "hash" in kernel.metadata:
        candidate.version = entry.version(kernel)
        candidate.reload = {
            "root": os.path.dirname(entry.path),
            "hash": kernel.metadata["hash"],
            "file": kernel.stem + ".json",
            "backend": job.backend,
            # Stock Triton follows the manifest's paths, which are right only where jobs run.
            "hook": kernel.needs_hook
            or root.job_path != paths.plain(root.path)
            or not all(map(os.path.isabs, manifest.folders)),
        }
    return candidate


def _job(entry: Entry, kernel: Kernel, compare: bool) -> LaunchSpec:
    listing, metadata = entry.listing, kernel.metadata
    backend, arch = kernel.target
    binary = kernel.binary_file
    assert binary is not None
    job = LaunchSpec(backend, listing.child(binary), kernel.name, arch)
    ir = next((n for n in map(kernel.member, (".ttir", ".source")) if n in listing.files), None)
    types = signatures.from_ir(inductor.read_text(listing.child(ir))) if ir else None
    if backend == "cpu":
        job.triton_cpu, job.types = True, types or []
        job.unlaunchable = (
            "" if types is not None else "Without its IR, its parameters are unknown."
        )
        beside = [name for name in entry.loose if "launcher" in name and name.endswith(".so")]
        job.launcher = listing.child(beside[0]) if beside else None
        return job
    read_slots = signatures.from_cubin if backend == "cuda" else signatures.from_hsaco
    slots = read_slots(Elf(listing.read(binary, files.MAX_BINARY)), kernel.name)
    scratch = [metadata.get(f"{kind}_scratch_size") for kind in ("global", "profile")]
    hidden = 2 if scratch[1] is not None else int(scratch[0] is not None)
    job.types = signatures.reconcile(types, slots, hidden)
    job.sizes = [slot.size for slot in slots] or [signatures.size_of(kind) for kind in job.types]
    target = metadata.get("target")
    warp = target.get("warp_size", 32) if isinstance(target, dict) else 32
    job.threads = _count(metadata["num_warps"]) * _count(warp)
    job.shared = _count(metadata.get("shared", 0))
    job.scratch = max(_count(size or 0) for size in scratch)
    if (blocks := _count(metadata.get("num_ctas", 1))) > 1:
        x, y, z = map(_count, metadata.get("cluster_dims") or (blocks, 1, 1))
        job.cluster = [x, y, z]
    job.cooperative = bool(metadata.get("launch_cooperative_grid"))
    job.programmatic = bool(metadata.get("launch_pdl"))
    job.descriptors = [dict(meta) for meta in metadata.get("tensordesc_meta") or () if meta]
    if job.types.count(DESCRIPTOR) > len(job.descriptors) or any(
        d.get("is_im2col") for d in job.descriptors
    ):
        job.unlaunchable = "It takes a tensor descriptor that cannot be built from the entry."
    elif max(job.sizes, default=0) > _MAX_PARAMETER:
        raise ValueError("a parameter is too large")
    ptx = kernel.member(".ptx")
    job.compare, job.ptx = compare, listing.child(ptx) if ptx and ptx in listing.files else None
    return job


def _count(value: object) -> int:
    if not isinstance(value, int) or not 0 <= value < 1 << 31:
        raise ValueError(f"{str(value)[:40]} is not a count")
    return value


def from_cpp_kernel(item: Item) -> Candidate:
    path = item.path
    if problem := binary_problem(path, item.sizes[os.path.basename(path)], deep=True):
        return Candidate(
            Verdict(path, item.name, "failed", f"library-corrupt: The file {problem}.", "cpu")
        )
    signature = None
    with contextlib.suppress(OSError):
        signature = sources.cpp_signature(inductor.read_text(inductor.source_of(path)))
    types = signatures.from_cpp(signature[1]) if signature else None
    job = LaunchSpec("cpu", path, signature[0] if signature else "", types=types or [])
    if types is None:
        job.unlaunchable = "No source beside it gives a signature that can be called."
    return Candidate(Verdict(path, item.name, "checked", "", "cpu"), job)
