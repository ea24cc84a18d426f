"""Paths, the command line as a user runs it, and ways to compare and age caches."""

import contextlib
import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
import time
from pathlib import Path

from cachedoctor.core.protocols import ContentAddressed, HoldsSecrets
from cachedoctor.kinds.registry import KINDS

PROJECT = Path(__file__).resolve().parents[2]
FIXTURES = PROJECT / "fixtures"
WORKLOADS = FIXTURES / "workloads"
FIXTURE_HOME = "/tmp/cachedoctor-fixtures"
SCHEMA = json.loads((PROJECT / "cachedoctor/report/schema.json").read_text())
RECORDS = "*.cachedoctor"
CLI = [sys.executable, "-m", "cachedoctor"]
HAS_AVX_512 = " avx512vl" in Path("/proc/cpuinfo").read_text()
LOGGED_NAME = (
    "triton_per_fused__log_softmax__to_copy_abs_add_binary_cross_entropy_with_logits_div_gt_hypot_"
    "lt_mean_mse_loss_mul_neg_nll_loss_forward_pow_randint_relu_rsub_sigmoid_smooth_l1_loss_sub_"
    "sum_where_68"
)
# As root, give up the right to ignore permissions.
UNPRIVILEGED = (
    ["setpriv", "--bounding-set", "-dac_override,-dac_read_search"] if os.geteuid() == 0 else []
)


def name_of(length, prefix="k"):
    return (prefix + "_abcdefghi" * 50)[:length]


def environment(**changes):
    """Ours with `changes`. None unsets a variable, and PYTHONPATH keeps the project on it."""
    env = {**os.environ, **{name: str(value) for name, value in changes.items()}}
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [env.get("PYTHONPATH"), str(PROJECT)]))
    return {name: value for name, value in env.items() if changes.get(name, "") is not None}


def _spare_home(env):
    """`cachedoctor run` repairs the default caches, which must not be the developer's own."""
    home = Path(os.environ["CACHEDOCTOR_STATE_DIR"] + "-home")
    home.mkdir(exist_ok=True)
    has_root = {"TORCHINDUCTOR_CACHE_DIR", "TMPDIR"} & {*env, *os.environ}
    return {"HOME": home} if has_root else {"HOME": home, "TMPDIR": home}


def run(*command, env=None, **options):
    if "run" in command and "CACHEDOCTOR_STATE_DIR" in os.environ:
        env = {**_spare_home(env or {}), **(env or {})}
    options = {"capture_output": True, "text": True, "timeout": 600, **options}
    return subprocess.run(list(map(str, command)), env=environment(**env or {}), **options)


def cli(*arguments, prefix=(), **options):
    done = run(*prefix, *CLI, *arguments, **options)
    assert "run" in arguments or "Traceback" not in done.stderr, done.stderr
    return done


def commands_in_help():
    return re.findall(r"^  ([a-z]+)  ", cli("--help").stdout, re.M)


def cli_json(*arguments, **options):
    """The report, checked against the schema, with the exit code under 'exit'."""
    done = cli(*arguments, "--format", "json", **options)
    assert done.stdout, done.stderr
    return {**validated(json.loads(done.stdout)), "exit": done.returncode}


def validated(document):
    try:
        import jsonschema
    except ImportError:
        # `make test-gpu` installs nothing.
        return document
    jsonschema.Draft202012Validator(SCHEMA).validate(document)
    return document


def rules(report, *severities):
    document = report if isinstance(report, dict) else validated(report.to_json())
    wanted = severities or ("error", "warning")
    return {finding["rule"] for finding in document["findings"] if finding["severity"] in wanted}


def explained(text):
    return [cause["rule"] for cause in cli_json("explain", "-", input=text)["causes"]]


def snapshot(root):
    """Every path below `root`, with each file's content, mode, owner and time."""
    state = {}
    for path in Path(root).rglob("*"):
        status = path.lstat()
        regular = path.is_file() and not path.is_symlink()
        digest = regular and hashlib.sha256(path.read_bytes()).hexdigest()
        details = (digest, status.st_mode, status.st_uid, status.st_mtime_ns)
        state[str(path.relative_to(root))] = details if regular else None
    return state


def contents(root):
    return {name: details[0] for name, details in snapshot(root).items() if details}


def age(root, days):
    then = time.time() - days * 86400
    for path in (Path(root), *Path(root).rglob("*")):
        os.utime(path, (then, then))


def one(root, pattern):
    (path,) = Path(root).rglob(pattern)
    return path


def cut(path, size=None):
    os.truncate(path, path.stat().st_size // 2 if size is None else size)


def edit_json(path, change):
    document = json.loads(path.read_text())
    change(document)
    path.write_text(json.dumps(document))


def place_fixture(name, root):
    """Copy a fixture's entry into `root` as if it had been compiled there, and return it."""
    (source,) = (FIXTURES / "caches" / name).iterdir()
    entry = Path(root) / source.name
    shutil.copytree(source, entry)
    manifest = one(entry, "__grp__*")
    here = json.dumps(str(root))[1:-1]
    manifest.write_text(manifest.read_text().replace(f"{FIXTURE_HOME}/{name}", here))
    return entry


def graph_folder(root, area="fxgraph"):
    """A key folder in which Inductor would keep a graph."""
    folder = Path(root, "fxgraph/aa/f" + "a" * 51 if area == "fxgraph" else f"{area}/{'a' * 52}")
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def unpack(name, folder):
    with tarfile.open(FIXTURES / "caches" / f"{name}.tar.xz") as archive:
        archive.extractall(folder, filter="data")
        return Path(folder) / archive.getnames()[0]


def workers():
    """The `verify` workers that this test started and that are still alive."""
    mark = os.environ["CACHEDOCTOR_STATE_DIR"].encode() + b"\0"
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if b"launch.worker" in (process / "cmdline").read_bytes():
                found += [process.name] if mark in (process / "environ").read_bytes() else []
    return found


def wait_until(condition):
    for _ in range(6000):
        if condition():
            return
        time.sleep(0.01)
    raise AssertionError("it never happened")


def as_copied(root):
    """`contents`, as they would be without the values of variables."""
    found = {}
    for name in contents(root):
        path = Path(root, name)
        data, own = path.read_bytes(), path.name
        for kind in (each for each in KINDS if each.name != "sealed"):
            if isinstance(kind, HoldsSecrets) and (redact := kind.redactor(own)):
                data = redact(data)
                own = kind.name_for(own, data) if isinstance(kind, ContentAddressed) else own
        found[str(Path(name).with_name(own))] = hashlib.sha256(data).hexdigest()
    return found
