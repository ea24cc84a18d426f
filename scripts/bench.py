"""Time the commands on caches that are built from real entries.

    python scripts/bench.py [start] [scan] [large] [inductor] [slow] [copy] [undo] [explain]
    python scripts/bench.py [why] [record] [preflight]

Each figure is the wall time of whole processes on a warm page cache. `slow` needs root and
libfuse3, and the last two need torch.
"""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from cachedoctor.formats import pickles
from cachedoctor.kinds.inductor.sources import content_hash
from scripts.measuring import (
    build,
    compare_preflight,
    in_turns,
    measure,
    run_parts,
    show,
    workplace,
)
from tests.support import mounts
from tests.support.common import CLI, FIXTURES, WORKLOADS, environment, one, unpack

LOSSES = "/tmp/torchinductor_losses"
# At any other width, each CPU graph is a finding and is read whole.
WIDTH_OF_THE_FIXTURE = "CACHEDOCTOR_VECTOR_BITS=512"


def _write_variant(root, number, entry, graphs):
    """An AOT entry and its graphs under new keys, with other inputs. Returns how many graphs."""
    tag = content_hash(b"%d" % number)
    keys = {
        old: "f" + content_hash((tag + old).encode()) for old in graphs if old.encode() in entry
    }

    def change(text):
        if "] example_inputs[0]: " in text[:80]:
            return f"[{tag}" + text[52:].replace("Size([", f"Size([{number}")
        return keys.get(text, text)

    folders = {f"fxgraph/{new[1:3]}/{new}": graphs[old] for old, new in keys.items()}
    for folder, data in {**folders, f"aotautograd/a{tag}": entry}.items():
        (root / folder).mkdir(parents=True)
        data = pickles.rewrite(data, change)
        (root / folder / content_hash(data)).write_bytes(data)
    return len(keys)


class Bench:
    def __init__(self, home):
        self.home = home
        self.losses = unpack("inductor-losses", home)
        # Two Inductor kernels of about 90 KiB and two small ones.
        found = self.losses.rglob("*softmax_online_0.cubin")
        self.models = [path.parent for path in sorted(found)]
        self.models += [
            next((FIXTURES / "caches" / f"triton-{v}").iterdir()) for v in ("3.6.0", "3.9.0")
        ]

    def cache(self, count, link=False):
        root = self.home / str(count)
        return root if root.exists() else build(root, self.models, count, link)

    def graphs(self, model, count=500):
        """Copies of a cache's graphs, each under a key of its own."""
        root, graphs = self.home / f"graphs of {model.name}", sorted(model.glob("fxgraph/*/*/*"))
        for number in range(0 if root.exists() else count):
            key = "f" + content_hash(b"%d" % number)
            folder = root / "fxgraph" / key[1:3] / key
            folder.mkdir(parents=True)
            shutil.copy(graphs[number % len(graphs)], folder)
        return root

    def start(self):
        cpu = one(unpack("inductor-cpu", self.home / "cpu").parent, "torchinductor_*")
        for work, runs, arguments in (
            ("--help", 21, ["--help"]),
            ("scan, 20 kernels", 21, ["scan", self.cache(20)]),
            ("scan, 10,000 kernels", 15, ["scan", self.cache(10_000)]),
            ("scan, 500 graphs", 15, ["scan", self.graphs(self.losses), "--for-root", LOSSES]),
            ("scan, 500 CPU graphs", 15, ["scan", self.graphs(cpu), "--fail-on", "never"]),
        ):
            command = ["env", WIDTH_OF_THE_FIXTURE, *CLI, *arguments]
            show(
                work,
                *in_turns(command, [sys.executable, "-c", "import typer"], runs=runs),
                "import typer",
            )

    def scan(self):
        scan = [*CLI, "scan", self.cache(10_000)]
        du, ours = in_turns(["du", "-s", scan[-1]], scan, runs=7)
        show("scan, 10,000 kernels", ours, du, "du -s")

    def large(self):
        root = self.cache(30_000, link=True)
        small, ours = in_turns([*CLI, "scan", self.cache(10_000)], [*CLI, "scan", root], runs=1)
        show("scan, 30,000 kernels", ours, small, "10,000")
        subprocess.run(["rm", "-rf", root], check=True)

    def inductor(self):
        root = self.graphs(self.losses)
        command = [*CLI, "scan", root, "--for-root", LOSSES]
        show("scan, 500 graphs", *in_turns(command, [*command, "--deep"], runs=3), "--deep")
        from cachedoctor import scan

        def bytes_read():
            return int(Path("/proc/self/io").read_text().split()[1])

        scan(self.losses)
        before = bytes_read()
        size = scan(root, for_root=command[-1], jobs=1).roots[0].bytes
        print(f"  it reads {(bytes_read() - before) / size:.0%} of their {size >> 20} MiB")

    def slow(self):
        root = self.cache(500)
        settings = {
            "backing": root,
            "delay_us": 1000,
            "options": "attr_timeout=0.1,entry_timeout=0.1",
        }
        try:
            with mounts.mounted("passthrough", self.home / "slow", **settings) as slow:
                command = [*CLI, "scan", slow, "--for-root", root]
                ours, alone = measure(*command, runs=3), measure(*command, "-j1", runs=1)
                show("scan, 500 kernels, 1 ms an operation", ours, alone, "one thread")
        except mounts.CannotMount as error:
            print(error)

    def copy(self):
        root, copy = self.cache(10_000), self.home / "copy"

        def clear():
            subprocess.run(["rm", "-rf", copy], check=True)
            os.sync()

        cp = measure("cp", "-a", root, copy, runs=1, before=clear)
        os.sync()
        show("fix, 10,000 moved entries", measure(*CLI, "fix", copy, runs=1), cp, "cp -a")
        ours = measure(*CLI, "migrate", root, copy, runs=1, before=clear)
        show("migrate, 10,000 entries", ours, cp, "cp -a")

    def undo(self):
        model, small = build(self.home / "moved", self.models[-1:], 1), None
        for count in (500, 2000):
            roots = self.home / f"roots-{count}"
            for number in range(count):
                shutil.copytree(model, roots / str(number), copy_function=os.link)
            env = {"CACHEDOCTOR_STATE_DIR": f"{roots}-state", "CACHEDOCTOR_PAUSE": 0}
            fixed = measure(*CLI, "fix", roots, runs=1, **env)
            ours = measure(*CLI, "undo", roots, runs=1, **env)
            show(f"fix, {count:,} roots", fixed)
            show(f"undo, {count:,} roots", ours, small, "500 roots")
            small = small or ours

    def explain(self):
        with (self.home / "log").open("w") as log:
            line = (
                "[rank{}]: step {} | loss 2.71828 | lr 3.0e-04 | memory 61.2 GiB | 4213 tokens/s\n"
            )
            block = "".join(line.format(n % 64, n) for n in range(100_000))
            while log.tell() < 1 << 30:
                log.write(block)
            log.write((FIXTURES / "logs/05-empty-manifest.txt").read_text())
        show("explain, 1 GiB log", measure(*CLI, "explain", self.home / "log", runs=1))

    def why(self):
        """Each graph is a real one from a GPU, with another shape and an AOT entry of its own."""
        source = unpack("inductor-two-precisions", self.home)
        entries = [path.read_bytes() for path in sorted(source.glob("aotautograd/*/*"))]
        graphs = {path.parent.name: path.read_bytes() for path in source.glob("fxgraph/*/*/*")}
        small = None
        for count in (125, 500):
            root, number, made = self.home / f"why-{count}", 0, 0
            while made < count:
                number += 1
                made += _write_variant(root, number, entries[number % len(entries)], graphs)
            ours = measure(*CLI, "why", root, runs=1)
            show(f"why, {made:,} graphs", ours, small, "125 graphs")
            small = small or ours
            shutil.rmtree(root)

    def record(self):
        env = {"TORCHINDUCTOR_CACHE_DIR": self.home / "record"}
        job = [sys.executable, WORKLOADS / "timed.py"]
        commands = {
            "plain": [*CLI, "run", "--", *job],
            "ours": [*CLI, "run", "--record", "--", *job],
        }
        samples = {name: [] for name in commands}
        # The first round fills the cache and the records.
        for _ in range(1 + 3):
            for name, command in commands.items():
                started = time.perf_counter()
                output = subprocess.check_output(command, env=environment(**env))
                samples[name].append({**json.loads(output), "start": time.perf_counter() - started})
        for figure, unit in (("start", "s"), ("first_call", "s"), ("call", "us")):
            plain, ours = (min(run[figure] for run in samples[name][1:]) for name in commands)
            print(
                f"record, {figure:<36}{ours:7.2f} {unit}  {ours / plain:.3f}x ({plain:.2f} {unit})"
            )

    def preflight(self):
        compare_preflight(self.home / "record", runs=2)


if __name__ == "__main__":
    with workplace() as home:
        bench = Bench(home)
        names = "start scan large inductor slow copy undo explain why record preflight"
        run_parts({name: getattr(bench, name) for name in names.split()})
