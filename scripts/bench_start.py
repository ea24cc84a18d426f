"""What `run` saves a warm start, and how well `why` accounts for one.

python scripts/bench_start.py [saving] [account]    on the CPU, with `make test-torch`'s torches
python scripts/bench_start.py llama own             on a GPU, with transformers
"""

import json
import os
import sys
import time
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from scripts.measuring import in_turns, run_parts, show, workplace
from tests.support.common import CLI, WORKLOADS, run
from tests.support.torches import OWN, TorchJob

VERSIONS = ["2.8.0", OWN, "2.16.0"]
RUN, WHY = [*CLI, "run", "--"], [*CLI, "why", "--format=json", "--"]


class Job:
    def __init__(self, home, version, *arguments, script="start.py"):
        torch = TorchJob(version, home / "-".join([version, *arguments]))
        self.command = [torch.python, WORKLOADS / script, *arguments]
        folder = torch.env["TMPDIR"]
        self.env = {**torch.env, "TRITON_CACHE_DIR": folder / "triton", "HOME": folder}
        self.env["PYTHONPATH"] = os.environ.get("PYTHONPATH", "")

    def start(self, *prefix):
        """Return the job's report with the whole time, and what went to standard error."""
        began = time.perf_counter()
        done = run(*prefix, *self.command, env=self.env)
        assert done.returncode == 0, done.stderr[-3000:]
        report = json.loads(done.stdout.splitlines()[-1])
        return {**report, "whole": time.perf_counter() - began}, done.stderr

    def show_account(self, name):
        report, errors = self.start(*WHY)
        spent = json.loads(errors.splitlines()[-1])["time"]
        share = (sum(spent.values()) - spent["import"]) / (report["first"] - report["second"])
        print(
            f"{name}: {share:.2f} of the first step's extra {report['first']:.1f} s",
            spent,
            flush=True,
        )


def saving(home):
    for version in VERSIONS:
        job = Job(home, version, "tiny")
        assert job.start()[0]["digest"] == job.start(*RUN)[0]["digest"]
        plain, ours = in_turns(job.command, [*RUN, *job.command], runs=5, **job.env)
        show(f"a tiny warm job under run, torch {version}", ours, plain, "plain")


def account(home, versions=VERSIONS, runs=7):
    for version in versions:
        job = Job(home, version, "mlp")
        for start in ("cold", "warm"):
            job.show_account(f"torch {version}, {start}")
        plain, watched = in_turns(job.command, [*WHY, *job.command], runs=runs, **job.env)
        show(f"a warm job under why, torch {version}", watched, plain, "plain")


def own(home):
    """The account with this interpreter's torch."""
    account(home, [OWN], runs=3)


def llama(home):
    job = Job(home, OWN, "llama")
    job.start(*RUN)
    (ours, _), (plain, _) = job.start(*RUN), job.start()
    assert ours["digest"] == plain["digest"]
    for part in ("whole", "first"):
        print(
            f"{part}: {ours[part]:.1f} s of {plain[part]:.1f} s, {ours[part] / plain[part]:.2f}x",
            flush=True,
        )
    print(job.start(*CLI, "run", "--expect-hits", "--")[1][-3000:])


if __name__ == "__main__":
    with workplace() as folder:
        sys.argv[1:] = sys.argv[1:] or ["saving", "account"]
        run_parts({part.__name__: partial(part, folder) for part in (saving, account, own, llama)})
