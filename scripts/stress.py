"""Repair and prune a cache under real jobs, and fail if any of them suffers.

    python scripts/stress.py 3.6.0 1000     that Triton, until 1,000 repairs are done
    python scripts/stress.py torch 100      torch.compile on the CPU, until 100 removals are

Under Triton, two stock jobs and one under the hook look the same kernels up in a tight loop, and
compile what they miss. Each round spoils entries in ways that a job survives, so any crash is the
repair's. Under torch, two jobs start, compile and end over and over, while `prune` tries to empty
their cache and its precompiled headers.
"""

import contextlib
import json
import os
import random
import shutil
import sys
import tempfile
import threading
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from cachedoctor import fix, prune
from tests.support.busy_job import BusyJob
from tests.support.common import name_of
from tests.support.judge import Judge

# Rounds in a row without a repair, after which none is going to happen.
PATIENCE = {"Triton": 10, "torch": 100}


class Stress:
    """Readers in threads, and rounds of repairs until there have been enough."""

    def __init__(self, name, wanted):
        self.name, self.wanted = name, wanted
        self.stop = threading.Event()
        self.outcomes = []
        self.repairs = Counter()
        self.done = 0

    def run(self, readers, repair):
        self.outcomes = [Counter() for _ in readers]
        threads = [
            threading.Thread(target=self._read, args=pair)
            for pair in zip(readers, self.outcomes, strict=True)
        ]
        for thread in threads:
            thread.start()
        try:
            self._repair(repair)
        finally:
            self.stop.set()
            for thread in threads:
                thread.join()

    def _read(self, reader, outcomes):
        try:
            for outcome in reader:
                outcomes[outcome] += 1
                if self.stop.is_set() or outcome == "DIED":
                    break
            reader.close()
        except Exception as error:
            print(f"A reader died: {error!r}", file=sys.stderr)
            outcomes["DIED"] += 1
        self.stop.set()

    def _repair(self, repair):
        turn = idle = 0
        while not self.stop.is_set() and idle < PATIENCE[self.name.split()[0]]:
            actions = repair(turn)
            self.repairs.update(f"{action.action} {action.status}" for action in actions)
            done = sum(action.status == "done" for action in actions)
            self.done += done
            turn, idle = turn + 1, 0 if done else idle + 1
            has_read = all(tally.total() > 1 for tally in self.outcomes)
            if self.done >= self.wanted and turn > 1 and has_read:
                return

    def verdict(self):
        total = sum(self.outcomes, Counter())
        crashes = total.total() - total["HIT"] - total["MISS"] - total["DIED"]
        print(
            f"{self.name}: {self.done} repairs, {self.repairs.total() - self.done} left to a job, "
            f"{total['HIT']} hits, {total['MISS']} compiles, {crashes} crashes"
        )
        print(dict(sorted(self.repairs.items())))
        failures = {
            "a job crashed or got a wrong kernel": crashes,
            "a reader died": total["DIED"],
            "a reader read nothing": not all(self.outcomes),
            f"only {self.done} of {self.wanted} repairs happened": self.done < max(self.wanted, 1),
        }
        for failure in filter(failures.get, failures):
            print(f"FAILED: {failure}")
        return int(any(failures.values()))


def replace(path, text):
    temporary = path.with_name("tmp.00000000")
    temporary.write_text(text)
    temporary.replace(path)


def spoil(entry, elsewhere, generator):
    """Leave it copied from another root, or under the wrong key. Both still hit."""
    manifests = sorted(entry.glob("__grp__*"), key=lambda path: -len(path.name))
    children = json.loads(manifests[0].read_text())["child_paths"]
    if generator.random() < 0.5:
        metadata = entry / Path(next(v for k, v in children.items() if k.endswith(".json"))).name
        replace(metadata, json.dumps({**json.loads(metadata.read_text()), "hash": "0" * 64}))
    else:
        copy = Path(tempfile.mkdtemp(dir=elsewhere))
        moved = {k: shutil.copy(entry / Path(v).name, copy) for k, v in children.items()}
        replace(manifests[0], json.dumps({"child_paths": moved}))


def look_up(judge, root, names):
    generator = random.Random(judge.process.pid)
    while True:
        yield judge(root, generator.choice(names))
        if judge.traceback:
            print(judge.traceback, file=sys.stderr)


def under_triton(version, wanted, folder):
    names = [name_of(60, f"k{n}") for n in range(min(50, max(10, wanted // 3)))]
    root, generator = folder / "cache", random.Random(0)

    def repair(turn):
        for entry in sorted(root.iterdir()):
            # An entry that a job is writing may be in any state.
            with contextlib.suppress(OSError, LookupError, ValueError):
                spoil(entry, folder, generator)
        actions = fix(root, max_name=64 if turn % 2 else None).actions
        if turn % 4 == 1:
            actions += prune(root, max_files=len(names) * 4, kernel="k1*", slim=True).actions
        return actions

    stress = Stress(f"Triton {version}", wanted)
    with contextlib.ExitStack() as stack:
        judges = [Judge(version), Judge(version), Judge(version, hook=True)]
        for judge in judges:
            stack.callback(judge.close)
        judges[0].fill(root, *names)
        print("The cache is filled.", flush=True)
        stress.run([look_up(judge, root, names) for judge in judges], repair)
    return stress.verdict()


def come_and_go(seed, stop, env):
    """One job after another, with gaps in which `prune` may remove their sources as well."""
    generator = random.Random(seed)
    while True:
        with BusyJob(**env) as job:
            for _ in range(generator.randint(2, 8)):
                outcome = job.compile(generator.randrange(3))
                if outcome not in ("HIT", "MISS"):
                    print(job.log, file=sys.stderr)
                yield outcome
                stop.wait(generator.uniform(0, 4))
        stop.wait(generator.uniform(0, 20))


def under_torch(wanted, folder):
    # With no variable for the root, the headers lie in it too.
    home = folder / "tmp"
    home.mkdir()
    env = {"TMPDIR": home, "TORCHINDUCTOR_CACHE_DIR": None}
    selectors = [{"kernel": "cpp_*"}, {"older_than": "20s"}, {"kernel": "cpp_*"}, {"max_size": 0}]
    stress = Stress("torch", wanted)

    def repair(turn):
        stress.stop.wait(1)
        return prune(home / "torchinductor_*", missing_ok=True, **selectors[turn % 4]).actions

    stress.run([come_and_go(seed, stress.stop, env) for seed in (1, 2)], repair)
    return stress.verdict()


def main(compiler, wanted):
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(CACHEDOCTOR_STATE_DIR=f"{folder}/state", CACHEDOCTOR_PAUSE="2")
        if compiler == "torch":
            return under_torch(wanted, Path(folder))
        return under_triton(compiler, wanted, Path(folder))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1], int(sys.argv[2])))
