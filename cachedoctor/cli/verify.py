"""`cachedoctor verify`."""

from functools import partial
from typing import Annotated

from typer import Option

from cachedoctor import words
from cachedoctor.cli import options as o


def verify(
    paths: o.Paths = None,
    *,
    deep: Annotated[bool, Option("--deep", help="Also compare each cubin with its PTX.")] = False,
    no_launch: Annotated[bool, Option("--no-launch", help="Run nothing from the cache.")] = False,
    kernel: o.Kernel = None,
    device: Annotated[int, Option(metavar="N", help="Which of the visible GPUs to use.")] = 0,
    timeout: Annotated[float, Option(metavar="SECONDS", help="How long a kernel may run.")] = 5,
    for_root: o.ForRoot = None,
    fail_on: o.Threshold = o.FailOn.error,
    missing_ok: o.MissingOk = False,
    python: o.Python = None,
    jobs: o.Jobs = None,
    form: o.CiOutput = o.CiFormat.text,
    verbose: o.Verbose = False,
) -> None:
    """Reload and launch each kernel. Runs code from the cache.

    \b
    Examples:
      cachedoctor verify /tmp/torchinductor_*
      cachedoctor verify --deep --kernel 'triton_tem_*'
    """
    from cachedoctor.caches.locate import packed_form
    from cachedoctor.cli import output
    from cachedoctor.launch.report import write_verification
    from cachedoctor.launch.verify import verify
    from cachedoctor.report.progress import progress_bar

    with progress_bar() as progress:
        result = verify(
            paths,
            deep=deep,
            no_launch=no_launch,
            kernel=kernel,
            device=device,
            timeout=timeout,
            for_root=for_root,
            missing_ok=missing_ok,
            python=python,
            jobs=jobs,
            progress=progress,
        )
    # The kernels of a packed cache have a cure of their own, as nothing mends them in place.
    packed = {fault.path for fault in result.findings if fault.cure}
    failed = [
        each for each in result.kernels if each.status == "failed" and each.path not in packed
    ]
    # A binary that is whole and wrong is beyond what `fix` can see.
    beyond_fix = [verdict.name for verdict in failed if verdict.compared or verdict.cure == "prune"]
    places = output.places([path for path in paths or () if not packed_form(path)])
    next_command = None
    if any(verdict.cure == "fix" for verdict in failed):
        next_command = words.command("fix", *places, *words.flags(deep=True, for_root=for_root))
    elif beyond_fix:
        next_command = words.command("prune", *places, "--kernel", beyond_fix[-1])
    if form in (o.CiFormat.github, o.CiFormat.junit):
        output.show_for_ci(result, form, fail_on)
    else:
        write = partial(write_verification, next_command=next_command)
        output.show(result, form, write, verbose=verbose)
    raise SystemExit(result.exit_code(fail_on.value))
