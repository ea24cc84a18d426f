"""Run a real job under `cachedoctor run` over and over, with a mishap before each start.

    python scripts/chaos.py triton 200 [SEED]
    python scripts/chaos.py torch 30 [SEED]

A mishap kills the job or `run` at a random moment, or cuts, empties or deletes a random file of the
cache. Each start that is left alone must give the right result, and compile only what was lost.
"""

import contextlib
import json
import random
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from tests.support.common import RECORDS, WORKLOADS, cut
from tests.support.jobs import Node, kernels, warnings_in

MISHAPS = ("kill the job", "kill run", "cut", "empty", "delete")


class TritonJob:
    command = kernels(5)

    def units(self, node):
        """What a job compiles as one, by its name, with the files that it takes."""
        manifests = node.root.glob("*/__grp__*")
        return {path.stem.removeprefix("__grp__"): set(path.parent.iterdir()) for path in manifests}

    def compiled(self, report, first):
        assert report["digest"] == first["digest"], "the machine code differs"
        return set(report["compiled"])


class TorchJob:
    command = (sys.executable, WORKLOADS / "cpu_model.py", "mixed")

    def units(self, node):
        root = node.home / "inductor"
        return {
            "graph": {*root.glob("fxgraph/*/*/*"), *root.glob("aotautograd/*/*")},
            "kernel": set(root.glob("*/*.main.*")),
        }

    def compiled(self, report, first):
        assert report["right"], "the result is wrong"
        counts = {"graph": report["graph_misses"], "kernel": report["compiles"]}
        return {unit for unit, count in counts.items() if count}


class Chaos:
    def __init__(self, job, home, seed):
        self.job, self.random = job, random.Random(seed)
        # A precompiled header would take most of each start.
        self.node = Node(
            home,
            CACHEDOCTOR_PAUSE=0,
            CACHEDOCTOR_STATE_DIR=home / "state",
            TORCHINDUCTOR_CPP_CACHE_PRECOMPILE_HEADERS=0,
        )
        started = time.monotonic()
        self.first = self.node.report(job=job.command)
        self.cold_seconds = time.monotonic() - started
        self.counts = Counter()

    def files(self):
        roots = (self.node.root, self.node.home / "inductor")
        paths = sorted(path for root in roots for path in root.rglob("*") if path.is_file())
        return [path for path in paths if not path.parent.match(RECORDS)]

    def damage(self, how):
        """Returns the units that may have to be compiled again."""
        path = self.random.choice(self.files())
        lost = {name for name, files in self.job.units(self.node).items() if path in files}
        if how == "delete":
            path.unlink()
        else:
            cut(path, 0 if how == "empty" else self.random.randint(0, path.stat().st_size))
        return lost, path

    def kill(self, how):
        """Take some units away, and kill the start that compiles them again."""
        units = self.job.units(self.node)
        lost = set(self.random.sample(sorted(units), self.random.randint(1, len(units))))
        for path in (path for name in lost for path in units[name]):
            path.unlink()
        with self.node.started(job=self.job.command) as process, contextlib.suppress(psutil.Error):
            time.sleep(self.random.uniform(0, self.cold_seconds))
            supervisor = psutil.Process(process.pid)
            children = (
                child
                for child in supervisor.children()
                if str(self.job.command[1]) in child.cmdline()
            )
            (next(children, supervisor) if how == "kill the job" else supervisor).kill()
            process.wait()
        return lost, ""

    def round(self):
        how = self.random.choice(MISHAPS)
        lost, path = self.kill(how) if how.startswith("kill") else self.damage(how)
        done = self.node.run(job=self.job.command)
        case = f"after '{how}' {path}:\n{done.stderr[-3000:]}"
        assert done.returncode == 0 and not warnings_in(done.stderr), case
        compiled = self.job.compiled(json.loads(done.stdout.splitlines()[-1]), self.first)
        assert compiled <= lost, f"{compiled - lost} compiled {case}"
        self.counts.update(
            {how: 1, "repairs": "repaired 0" not in done.stderr, "compiles": len(compiled)}
        )


def main(producer, rounds, seed="1"):
    with tempfile.TemporaryDirectory() as home:
        chaos = Chaos({"triton": TritonJob, "torch": TorchJob}[producer](), Path(home), int(seed))
        for _ in range(int(rounds)):
            chaos.round()
    print(f"{producer}: {rounds} starts succeeded.", dict(sorted(chaos.counts.items())))


if __name__ == "__main__":
    main(*sys.argv[1:])
