"""`cachedoctor explain`."""

from typing import Annotated

from typer import Argument

from cachedoctor.cli import options as o


def explain(
    subject: Annotated[
        str, Argument(metavar="LOG|-|RULE", help="A log, - for standard input, a rule, or 'rules'.")
    ],
    *,
    form: o.Output = o.Format.text,
    verbose: o.Verbose = False,
) -> None:
    """Find the cause and the cure of an error in a log.

    \b
    Examples:
      cachedoctor explain slurm-4711.out
      python train.py 2>&1 | cachedoctor explain -
      cachedoctor explain manifest-stale
    """
    from cachedoctor.cli import output
    from cachedoctor.logs.explain import explain
    from cachedoctor.logs.report import write_explanation
    from cachedoctor.report.progress import progress_bar

    with progress_bar() as progress:
        explanation = explain(subject, progress=progress)
    output.show(explanation, form, write_explanation, verbose=verbose)
