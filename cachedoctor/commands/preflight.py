"""Can this host compile, and can it use this cache?"""

import glob
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace

from cachedoctor import words
from cachedoctor.cache.roots import Tree
from cachedoctor.checks import directory, fit, jit_globals, toolchain
from cachedoctor.commands.arguments import expand, find_trees, roots_of
from cachedoctor.commands.listing import take_stock
from cachedoctor.commands.results import Report
from cachedoctor.commands.survey import Policy, in_order, survey
from cachedoctor.commands.verify import verify
from cachedoctor.errors import CacheDoctorError
from cachedoctor.host import hook_settings, paths, settings
from cachedoctor.kinds.triton.versions import release
from cachedoctor.model.finding import Finding

_NEWEST_KNOWN = (3, 9)
_NOT_SOURCE = ("site-packages", "node_modules", "__pycache__")


@dataclass(frozen=True)
class Questions:
    sources: list[str]
    require_gpu: bool
    launch: bool
    trial_compile: bool


def preflight(
    given: list[str], for_root: str | None, policy: Policy, questions: Questions
) -> Report:
    job = policy.interpreter
    source_files = list(_source_files(questions.sources))
    for path in given:
        if os.path.isfile(path):
            find_trees(path)
    trees = find_trees(given, for_root, missing_ok=True)
    result = survey(trees, policy)
    found = [replace(f, severity="error") if _needs_hook(f) else f for f in result.findings]
    policy.pool.report("Asking the interpreter", 0, 1)
    found += toolchain.check(job, questions.require_gpu, questions.trial_compile)
    found += _check_directories(given, for_root, trees, policy)
    if job.torch or job.python.triton_version:
        for root, items in take_stock(trees, policy.pool).roots:
            judged = fit.judge(items, job, policy.pool)
            found += [*fit.summarize(root.path, items, judged), *(f for _, f in judged.foreign)]
    triton = release(job.python.triton_version or "") or _NEWEST_KNOWN
    if jit_globals.is_allowed_by_environment():
        found.append(jit_globals.allowance_finding(job.path))
    for findings in policy.pool.map(
        "Reading source", lambda p: jit_globals.check_file(p, triton), source_files
    ):
        found += findings
    kernels = None
    if questions.launch:
        pool = policy.pool
        verified = verify(
            given,
            deep=policy.deep,
            for_root=for_root,
            missing_ok=True,
            python=job.path,
            jobs=pool.jobs,
            progress=pool.progress,
        )
        kernels = verified.kernels
        found += [finding for finding in verified.findings if finding not in found]
    notes = [_host_line(policy)]
    return Report(
        "preflight", result.summaries, in_order(policy.chosen(found)), notes=notes, kernels=kernels
    )


def _needs_hook(finding: Finding) -> bool:
    return finding.rule == "hook-required" and not hook_settings.hook_is_on()


def _host_line(policy: Policy) -> str:
    job = policy.interpreter
    python = job.python
    gpus = ", ".join(sorted({f"{gpu.name} ({gpu.arch})" for gpu in job.gpus})) or "no GPU"
    torch = f"torch {python.torch_version}" if python.torch_version else "no torch"
    triton = f"Triton {python.triton_version}" if python.triton_version else "no Triton"
    return f"Python {python.version}, {torch}, {triton}, {gpus}."


def _check_directories(
    given: list[str], for_root: str | None, trees: list[Tree], policy: Policy
) -> Iterator[Finding]:
    python = policy.interpreter.python
    places = [
        paths.plain(root.path)
        for root in roots_of(trees)
        if given and root.kind in ("inductor", "triton")
    ]
    if given:
        # A folder that holds no cache yet is where the cache will be.
        named = expand(given, missing_ok=True) + [
            os.path.abspath(p) for p in given if not glob.has_magic(p)
        ]
        places += [
            p
            for p in named
            if not os.path.isfile(p) and not any(paths.is_within(r, p) for r in places)
        ]
    else:
        places += [settings.inductor_root().path] if python.torch_version else []
        places += [settings.triton_root().path] if python.triton_version else []
    for place in dict.fromkeys(places):
        yield from directory.check_directory(place)
        if python.triton_version:
            job_path = paths.absolute(for_root) if for_root else place
            limits, version = policy.target.limits(place), python.triton_version
            # Recent triton-windows lifts the path limit itself.
            limits = limits.extended() if os.name == "nt" and release(version) >= (3, 7) else limits
            yield directory.check_name_budget(
                place, job_path, limits, version, hook_settings.hook_is_on()
            )


def _source_files(sources: list[str]) -> Iterator[str]:
    for source in sources:
        if not (found := expand(source, missing_ok=True)):
            raise CacheDoctorError(
                f"--source {words.quote(source)} does not exist. Give a Python file or a folder."
            )
        for path in found:
            if not os.path.isdir(path):
                yield path
            for folder, below, names in os.walk(path):
                below[:] = sorted(
                    n for n in below if not n.startswith(".") and n not in _NOT_SOURCE
                )
                yield from (os.path.join(folder, n) for n in sorted(names) if n.endswith(".py"))
