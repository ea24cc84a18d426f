"""Repair entries under real Triton readers and writers, and count the crashes.

    python scripts/stress.py 3.6.0 1000

Two stock jobs and one under the hook look the same kernels up in a tight loop, and compile what
they miss. Each round spoils entries in ways that a job survives, so any crash is the repair's.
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

from cachedoctor import fix
from cachedoctor.commands.prune import Selectors, prune
from tests.support.common import name_of
from tests.support.judge import Judge


def replace(path, text):
    temporary = path.with_name("tmp.00000000")
    temporary.write_text(text)
    temporary.replace(path)


def spoil(entry, elsewhere, random):
    """Leave it copied from another root, or under the wrong key. Both still hit."""
    manifests = sorted(entry.glob("__grp__*"), key=lambda path: -len(path.name))
    children = json.loads(manifests[0].read_text())["child_paths"]
    if random.random() < 0.5:
        metadata = entry / Path(next(v for k, v in children.items() if k.endswith(".json"))).name
        replace(metadata, json.dumps({**json.loads(metadata.read_text()), "hash": "0" * 64}))
    else:
        copy = Path(tempfile.mkdtemp(dir=elsewhere))
        moved = {k: shutil.copy(entry / Path(v).name, copy) for k, v in children.items()}
        replace(manifests[0], json.dumps({"child_paths": moved}))


def work(judge, root, names, stop, outcomes):
    generator = random.Random(judge.process.pid)
    while not stop.is_set():
        outcome = judge(root, generator.choice(names))
        outcomes[outcome] += 1
        if judge.traceback:
            print(judge.traceback, file=sys.stderr)


def main(version, wanted):
    names = [name_of(60, f"k{n}") for n in range(min(50, max(10, wanted // 3)))]
    judges = [Judge(version), Judge(version), Judge(version, hook=True)]
    outcomes, repairs = [Counter() for _ in judges], Counter()
    done = 0
    generator, stop = random.Random(0), threading.Event()
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder) / "cache"
        os.environ.update(CACHEDOCTOR_STATE_DIR=f"{folder}/state", CACHEDOCTOR_PAUSE="2")
        judges[0].fill(root, *names)
        threads = [
            threading.Thread(target=work, args=(judge, root, names, stop, tally))
            for judge, tally in zip(judges, outcomes, strict=True)
        ]
        for thread in threads:
            thread.start()
        try:
            for turn in range(wanted):
                for entry in sorted(root.iterdir()):
                    # An entry that a job is writing may be in any state.
                    with contextlib.suppress(OSError, LookupError, ValueError):
                        spoil(entry, folder, generator)
                actions = fix(root, max_name=64 if turn % 2 else None).actions
                if turn % 4 == 1:
                    selectors = Selectors(None, None, len(names) * 4, ["k1*"], False, slim=True)
                    actions += prune(root, selectors).actions
                repairs.update(f"{action.action} {action.status}" for action in actions)
                done += sum(action.status == "done" for action in actions)
                if done >= wanted and turn:
                    break
        finally:
            stop.set()
            for thread, judge in zip(threads, judges, strict=True):
                thread.join()
                judge.close()
    total = sum(outcomes, Counter())
    crashes = total.total() - total["HIT"] - total["MISS"]
    print(
        f"Triton {version}: {done} repairs, {repairs.total() - done} left to a writer, "
        f"{total['HIT']} hits, "
        f"{total['MISS']} compiles, {crashes} crashes"
    )
    print(dict(sorted(repairs.items())))
    return int(crashes > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1], int(sys.argv[2])))
