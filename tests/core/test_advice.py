"""Each printed cure that is a command is pasted in the state that caused it."""

import json
import shlex
import sys

import pytest

from cachedoctor import fix
from cachedoctor.core.rules import CACHE_RULES
from cachedoctor.logs.causes import _CASES, CAUSES
from tests.support.common import (
    CLI,
    FIXTURES,
    PROJECT,
    UNPRIVILEGED,
    WORKLOADS,
    age,
    cli,
    cli_json,
    cut,
    edit_json,
    name_of,
    one,
    rules,
    run,
    unpack,
)
from tests.support.cpu_job import WARM
from tests.support.pasting import commands_in, paste

COMPILE = [sys.executable, "-Wignore", WORKLOADS / "compile_once.py", "cuda:90"]


def test_every_kind_of_command_is_pasted_here():
    cures = [rule.advice for rule in CAUSES.values()] + [cure for _, cure in _CASES.values()]
    kinds = {
        " ".join(line.split()[:2]) if line.startswith("cachedoctor") else line.split()[0]
        for cure in cures
        for line in commands_in(str(cure))
    }
    pasted = {"cachedoctor fix", "cachedoctor prune", "cachedoctor run", "eval", "export", "unset"}
    look_further = {
        f"cachedoctor {name}" for name in ("bisect", "preflight", "scan", "verify", "why")
    }
    in_test_stores_and_test_preflight = {"cachedoctor compact", "cachedoctor migrate"}
    install_packages = {"apt-get", "dnf", "pip"}
    assert kinds == pasted | in_test_stores_and_test_preflight | look_further | install_packages


def _in_fixture(name, pattern, damage=cut):
    def stage(root, entry):
        unpack(name, root)
        fix(root)
        damage(min(root.rglob(pattern)))

    return stage


def _age_a_temporary(root, entry):
    (entry / "add_one.ptx.tmp.pid_7_abc").touch()
    age(root, 1)


def _repeat_a_row(root, entry):
    rows = (FIXTURES / "tunableop_results0.csv").read_text()
    (root / "tunableop_results0.csv").write_text(rows + "Gemm,broken\n")


def _move_an_old_vllm(root, entry):
    unpack("vllm-0.32-cpu", root)
    for factors in root.rglob("cache_key_factors.json"):
        factors.unlink()


DAMAGE = {
    "manifest-missing": lambda root, entry: one(entry, "__grp__*").unlink(),
    "manifest-corrupt": lambda root, entry: cut(one(entry, "__grp__*")),
    "manifest-stale": lambda root, entry: one(entry, "__grp__*").write_text(
        one(entry, "__grp__*").read_text().replace(str(root), "/old")
    ),
    "member-missing": lambda root, entry: one(entry, "*.cubin").unlink(),
    "metadata-corrupt": lambda root, entry: cut(entry / "add_one.json"),
    "binary-corrupt": lambda root, entry: cut(one(entry, "*.cubin")),
    "key-mismatch": lambda root, entry: edit_json(
        entry / "add_one.json", lambda metadata: metadata.update(hash="ab" * 32)
    ),
    "library-corrupt": lambda root, entry: (entry / "cuda_utils.so").touch(),
    "temp-leftover": _age_a_temporary,
    "source-corrupt": _in_fixture("inductor-losses", "c*.py"),
    "autotune-corrupt": _in_fixture("inductor-losses", "*.best_config"),
    "graph-corrupt": _in_fixture("inductor-losses", "fxgraph/*/*/*"),
    "graph-stale": lambda root, entry: unpack("inductor-losses", root),
    "artifact-corrupt": _in_fixture("vllm-0.32-cpu", "model"),
    "handle-dangling": _in_fixture("vllm-0.32-cpu", "artifact_*", lambda path: path.unlink()),
    "handle-stale": _move_an_old_vllm,
    "tunableop-corrupt": _repeat_a_row,
}


@pytest.fixture
def root(tmp_path):
    (tmp_path / "the user's $cache").mkdir()
    return tmp_path / "the user's $cache"


@pytest.mark.parametrize("rule", DAMAGE)
def test_the_cure_of_a_scan_mends_the_cache_that_was_scanned(root, entry, rule):
    assert CACHE_RULES[rule].advice.suggests("fix")
    DAMAGE[rule](root, entry)
    (line,) = commands_in(cli("scan", root, "--select", rule).stdout)
    assert paste(line).returncode == 0
    assert rule not in rules(cli_json("scan", root), "error", "warning", "info")


def test_the_cure_of_a_log_mends_the_cache_that_it_names(tmp_path, judges):
    judge, root = judges(), tmp_path / "a cache"
    helper = one(judge.fill(root, "k"), "k.json").with_name("cuda_utils.so")
    helper.touch()
    log = run(sys.executable, "-c", "import cuda_utils", cwd=helper.parent).stderr
    (line,) = commands_in(cli("explain", "-", input=log).stdout)
    assert paste(line).returncode == 0 and not helper.exists() and judge(root, "k") == "HIT"


def test_the_cures_of_a_long_name(root, judges, triton_site):
    name = name_of(140)
    judges().fill(root, name)
    job, env = [*COMPILE, name], {"PYTHONPATH": triton_site("3.6.0"), "TRITON_CACHE_DIR": root}
    _, mend = commands_in(cli("scan", root, "--max-name", 143).stdout)
    paste(mend)
    text = cli("scan", root, "--max-name", 143).stdout
    assert "name-too-long" not in text
    wrapper, evaluated, *_ = commands_in(text)
    assert paste(wrapper.replace("CMD", shlex.join(map(str, job))), env=env).stderr.startswith(
        "HIT\n"
    )
    assert paste(evaluated, job, env).stdout == "HIT\n"


@pytest.fixture
def host(tmp_path, bare_python, triton_site):
    """A user with Triton alone, whose folders are all below `tmp_path`."""
    for name in ("home", "tmp"):
        (tmp_path / name).mkdir()
    env = {"HOME": tmp_path / "home", "TMPDIR": tmp_path / "tmp", "XDG_CACHE_HOME": None}
    env["PYTHONPATH"] = triton_site("3.6.0")
    return env, ["preflight", "--no-compile", "--python", bare_python]


def only_export(text):
    (line,) = (each for each in commands_in(text) if each.startswith("export "))
    return line


def test_an_unwritable_home(tmp_path, host):
    env, preflight = host
    env["HOME"].chmod(0o555)
    options = {"env": env, "prefix": UNPRIVILEGED}
    failed = run(*UNPRIVILEGED, *COMPILE, "k", env=env)
    assert "PermissionError" in failed.stdout
    explained = cli("explain", "-", input=failed.stdout, **options).stdout
    for text in (cli(*preflight, **options).stdout, explained):
        line = only_export(text)
        assert str(env["HOME"]) not in line and "VLLM_CACHE_ROOT=" in line
        assert paste(line, [*CLI, *preflight], **options).returncode == 0
        assert paste(line, [*COMPILE, "k"], **options).returncode == 0


@pytest.mark.parametrize(
    ("kind", "options", "rule"),
    [
        ("tmpfs", "ro", "dir-unwritable"),
        ("tmpfs", "noexec", "dir-noexec"),
        ("tmpfs", "size=8k", "dir-full"),
        ("tmpfs", "size=300m", "dir-full"),
        ("passthrough", "subtype=sshfs", "dir-network"),
    ],
)
def test_a_home_on_a_bad_mount(root, host, mount, kind, options, rule):
    env, preflight = host
    env["HOME"] = mount(kind, options=options, backing=root)
    report = cli_json(*preflight, env=env)
    (advice,) = (each["advice"] for each in report["findings"] if each["rule"] == rule)
    line = only_export(advice)
    after = json.loads(paste(line, [*CLI, *preflight, "--format=json"], env).stdout)
    assert rule not in rules(after)
    assert paste(line, [*COMPILE, "k"], env).stdout == "MISS\n"


def test_the_cure_for_another_host(tmp_path, host, mount):
    env, _ = host
    private = ["unshare", "-Urm", "sh", "-c", 'mount -t tmpfs t /var/tmp && exec "$@"', "-"]
    if run(*private, "true").returncode:
        pytest.skip("cannot hide a folder here")
    env["HOME"] = mount("tmpfs", options="ro")
    line = only_export(cli("explain", "dir-unwritable").stdout)
    assert paste(line, [*COMPILE, "k"], env, private).stdout == "MISS\n"


@pytest.mark.slow
def test_unwritable_locks(cpu_job):
    run("chmod", "-R", "a-w", cpu_job.root / "locks")
    report = cli_json("preflight", cpu_job.root, "--no-compile", prefix=UNPRIVILEGED)
    assert rules(report, "error") == {"locks-unwritable"}
    done = cpu_job.start(prefix=UNPRIVILEGED)
    assert done.returncode == 1
    text = cli("explain", "-", input=done.stderr, prefix=UNPRIVILEGED).stdout
    (line,) = commands_in(text)
    assert text.startswith("locks-unwritable") and paste(line, prefix=UNPRIVILEGED).returncode == 0
    assert cpu_job.report(prefix=UNPRIVILEGED) == WARM


@pytest.mark.slow
def test_a_default_root_that_is_not_ours_takes_the_headers_along(tmp_path, cpu_job):
    env = {"HOME": tmp_path, "TMPDIR": tmp_path / "tmp", "USER": "app", "LOGNAME": "app"}
    (tmp_path / "tmp/torchinductor_app").mkdir(0o555, parents=True)
    options = {"env": {**env, "XDG_CACHE_HOME": None}, "prefix": UNPRIVILEGED}
    line = only_export(cli("preflight", "--no-compile", **options).stdout)
    done = paste(line, [sys.executable, WORKLOADS / "cpu_model.py"], **options)
    assert '"right": true' in done.stdout, done.stderr


def test_a_helper_for_another_python(root, host):
    env, preflight = host
    helper = root / ("a" * 64) / "cuda_utils.so"
    helper.parent.mkdir()
    source = "void PyNext_Thing(void); void PyInit_cuda_utils(void) { PyNext_Thing(); }"
    run("cc", "-shared", "-fPIC", "-xc", "-", "-o", helper, input=source)
    env["PYTHONPATH"] = str(env["PYTHONPATH"]).replace("3.6.0", "3.1.0")
    (line,) = commands_in(cli(*preflight, root, "--select", "library-foreign", env=env).stdout)
    assert paste(line, [*CLI, *preflight, root], env).returncode == 0 and not helper.exists()


@pytest.mark.slow
def test_a_stale_global(root, host, triton_site):
    env, preflight = host
    env |= {"PYTHONPATH": triton_site("3.1.0"), "TRITON_CACHE_DIR": root}
    job = [sys.executable, WORKLOADS / "stale_global.py"]
    assert [run(*job, value, env=env).returncode for value in (2, 3)] == [0, 1]
    text = cli(*preflight, root, "--source", job[1], "--select", "kernel-global", env=env).stdout
    (line,) = commands_in(text)
    assert paste(line.replace("NAME", "scale"), [*job, 3], env).returncode == 0


@pytest.mark.torches
def test_a_user_with_no_name(tmp_path):
    python = PROJECT / ".tools/torch-2.8.0/bin/python"
    env = dict.fromkeys(("USER", "LOGNAME", "LNAME", "USERNAME")) | {"TMPDIR": tmp_path}
    options = {"env": env, "prefix": ["unshare", "-U", "--map-user=54321"]}
    job = [python, "-c", "import torch._dynamo, torch._inductor.codecache as c; c.cache_dir()"]
    assert "getpwuid" in paste("true", job, **options).stderr
    text = cli("preflight", "--no-compile", "--python", python, **options).stdout
    assert paste(only_export(text), job, **options).returncode == 0
