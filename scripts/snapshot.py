"""Save what each command does to each fixture, to compare two versions of the code.

    python scripts/snapshot.py before        # on the old code
    python scripts/snapshot.py after         # on the new code
    diff -r before after

Each scenario gets a file with every command's exit code, output and resulting files. Further
arguments choose scenarios by the start of their names.
"""

import hashlib
import json
import os
import re
import shutil
import sys
import tarfile
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import cachedoctor
from cachedoctor.__main__ import main
from tests.support import caches
from tests.support.common import FIXTURES, cut, place_fixture, unpack
from tests.support.fleet import GPU_HOST

# Graphs hold their root, and are named by their hash, so the folder must be the same each time.
HOME = Path(tempfile.gettempdir(), "cachedoctor-snapshot")
ARCHIVES = [
    *caches.ARCHIVES,
    "gpu-kernels",
    "inductor-two-precisions",
    "records-v1",
    "torch-2.4.1",
    "torch-2.7.1",
    "torch-2.16.0",
    "vllm-0.32-folders",
]
# These commands import torch, which takes seconds.
WITH_TORCH = ("triton", "inductor-losses", "inductor-cpu", "vllm-0.32-cpu", "torch-2.7.1")
ON_A_CACHE = """
scan cache
scan cache --deep --target windows --format json
list cache
list cache --format json
why cache --format json
verify cache --no-launch --format json
migrate cache copy --dry-run
migrate cache copy --format json
migrate cache copy --format json
migrate cache slim --slim --for-image --target ecryptfs --format json
migrate cache cache.tar.zst --format json
migrate cache blob --as mega --format json
migrate cache image.tar --as oci --for-image --for-root /opt/cache --format json
scan cache.tar.zst --format json
list cache.tar.zst --format json
migrate cache.tar.zst image.tar unpacked --format json
push cache store --fingerprint host.json --format json
push copy store --fingerprint host.json
compact store --format json
list store
pull store pulled --fingerprint host.json --format json
pull store cache --fingerprint host.json --dry-run --format json
fix cache --dry-run
fix cache --deep --format json
undo --format json
prune cache --kernel *a* --dry-run --format json
prune cache --max-size 300K --dry-run
prune cache --unused-for 1d --dry-run --format json
prune cache --slim --format json
prune cache --older-than 1d --format json
"""
ON_THIS_HOST = """
preflight cache --no-compile --min-fit 50 --format json
prune cache --stale --dry-run --format json
"""
ON_STORED_FILES = """
scan cache/shipped-v1/cache.tar.zst cache/shipped-v1/image.tar --format json
list cache/shipped-v1/store --format json
pull cache/shipped-v1/store pulled --fingerprint cache/shipped-v1/fingerprint.json --format json
compact cache/renewed-v1/store --format json
scan cache/sealed-gpu/aot cache/sealed-gpu/binary cache/sealed-gpu/wrapped --format json
fix cache/sealed-gpu/mega --for-root /opt/cache --format json
migrate cache/sealed-gpu/wrapped copy --format json
scan cache/tunableop_results0.csv --select tunableop-corrupt --format json
explain rules --format json
"""
VOLATILE = [
    (r"\d{4}-\d\d-\d\d([T ]\d\d:\d\d:\d\d)?", "DATE"),
    (r"\d{10}-[0-9a-f]{16}(\.[0-9a-f]{64})?", "PACK"),
    (r"cachedoctor-[0-9a-f]{16}\.tmp", "SCRATCH"),
    (r'("bytes_(sent|received)": )\d+', r"\1N"),
    (r"(, in|packs? of|fingerprints?,) [\d.]+ \w?i?B", r"\1 SIZE"),
]


def fill(cache, name):
    cache.mkdir(parents=True)
    if name == "triton":
        for entry in caches.ENTRIES:
            place_fixture(entry, cache)
    elif name == "stored":
        for archive in ("shipped-v1", "renewed-v1", "sealed-gpu"):
            unpack(archive, cache)
        shutil.copy(FIXTURES / "tunableop_results0.csv", cache)
    else:
        with tarfile.open(FIXTURES / "caches" / f"{name}.tar.xz") as archive:
            archive.extractall(cache, filter="data")


def damage(cache):
    """Cut, empty or delete every seventh file, and put a foreign file beside some of them."""
    files = sorted(path for path in cache.rglob("*") if path.is_file())
    for number, path in enumerate(files[::7]):
        if number % 4 == 3:
            path.unlink()
        else:
            cut(path, 0 if number % 4 == 2 else None)
        if number % 5 == 0:
            path.with_name("notes.txt").write_text("mine")


def set_times_and_modes(cache):
    for number, path in enumerate([*sorted(cache.rglob("*")), cache]):
        path.chmod(0o755 if path.is_dir() else path.stat().st_mode & 0o755)
        os.utime(path, (1_700_000_000 + number,) * 2)


def with_sorted_files(fields):
    if isinstance(fields.get("files"), list):
        fields["files"].sort()
    return fields


def run_command(line):
    """Run it in a fork, which spares each command the start of Python."""
    with tempfile.TemporaryFile() as output:
        if (pid := os.fork()) == 0:
            os.dup2(output.fileno(), 1)
            os.dup2(output.fileno(), 2)
            sys.argv = ["cachedoctor", *line.split()]
            try:
                main()
            except SystemExit as end:
                sys.stdout.flush()
                os._exit(end.code or 0)
        code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        output.seek(0)
        text = output.read().decode()
    if text.startswith("{"):
        text = json.dumps(json.loads(text, object_hook=with_sorted_files), indent=1) + "\n"
    return f"$ {line}\nexit {code}\n{text}"


def read_files(folder):
    state = {}
    for path in folder.rglob("*"):
        name = str(path.relative_to(folder))
        if name.startswith("state"):
            continue
        is_packed = name.endswith((".zst", ".tar"))
        data = b"" if is_packed or path.is_dir() else path.read_bytes()
        state[name] = f"{path.stat().st_mode:o} {hashlib.sha256(data).hexdigest()[:12]}"
    return state


def commands_for(scenario):
    if scenario == "logs":
        logs = sorted((FIXTURES / "logs").rglob("*.txt"))
        return [f"explain cache/{path.relative_to(FIXTURES)}" for path in logs]
    if scenario == "stored":
        return ON_STORED_FILES.strip().splitlines()
    lines = ON_THIS_HOST + ON_A_CACHE if scenario in WITH_TORCH else ON_A_CACHE
    return [line for line in lines.splitlines() if line]


def run_scenario(scenario):
    name, folder = scenario.removesuffix("+damage"), HOME / scenario
    shutil.rmtree(folder, ignore_errors=True)
    if name == "logs":
        shutil.copytree(FIXTURES / "logs", folder / "cache/logs")
    else:
        fill(folder / "cache", name)
    if name != scenario:
        damage(folder / "cache")
    set_times_and_modes(folder / "cache")
    (folder / "host.json").write_text(json.dumps(GPU_HOST.to_json()))
    os.chdir(folder)
    os.environ["CACHEDOCTOR_STATE_DIR"] = str(folder / "state")
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.environ["TRITON_CACHE_DIR"] = str(folder / "none")
    text, before = "", read_files(folder)
    for line in commands_for(scenario):
        text += run_command(line)
        if line.split()[0] not in ("scan", "list", "why", "explain") and "--dry-run" not in line:
            after = read_files(folder)
            changed = {path for path, _ in before.items() ^ after.items()}
            lines = (f"  file {path} {after.get(path, 'is gone')}\n" for path in sorted(changed))
            text, before = text + "".join(lines), after
    shutil.rmtree(folder)
    for pattern, replacement in VOLATILE:
        text = re.sub(pattern, replacement, text)
    return text


if __name__ == "__main__":
    results, wanted = Path(sys.argv[1]).resolve(), tuple(sys.argv[2:]) or ("",)
    os.environ.update(CACHEDOCTOR_PAUSE="0", CACHEDOCTOR_VECTOR_BITS="512")
    for function in cachedoctor.__all__:
        getattr(cachedoctor, function)
    filled = [name + state for name in ("triton", *ARCHIVES) for state in ("", "+damage")]
    scenarios = [name for name in (*filled, "stored", "logs") if name.startswith(wanted)]
    results.mkdir(parents=True, exist_ok=True)
    with ProcessPoolExecutor(2) as pool:
        for scenario, text in zip(scenarios, pool.map(run_scenario, scenarios), strict=True):
            (results / scenario).write_text(text)
