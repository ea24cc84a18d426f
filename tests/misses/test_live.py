"""`why -- CMD` and `run --expect-hits` on real jobs."""

import gzip
import json
import shutil
import sys

import pytest

from cachedoctor import fix
from tests.support.common import CLI, RECORDS, WORKLOADS, cli, cut, name_of, one, run, validated
from tests.support.cpu_job import WARM
from tests.support.variants import assert_causes

EXPECT_HITS = [*CLI, "run", "--expect-hits", "--"]
WHY = [*CLI, "why", "--format=json", "--"]
COMPILE = [sys.executable, WORKLOADS / "compile_once.py", "cuda:90"]


def report_of(done):
    assert done.returncode == 0, done.stderr
    return validated(json.loads(done.stderr.splitlines()[-1]))


@pytest.fixture
def triton_env(root, triton_site):
    return {"PYTHONPATH": triton_site("3.6.0"), "TRITON_CACHE_DIR": root}


@pytest.fixture
def script(cpu_job, tmp_path):
    """Runs a program of the test's own on the filled cache."""

    def start(text, prefix=WHY, **env):
        (tmp_path / "job.py").write_text("import os, torch\ntorch.set_num_threads(1)\n" + text)
        env = {"TORCHINDUCTOR_CACHE_DIR": cpu_job.root, "TMPDIR": cpu_job.home / "tmp", **env}
        return run(*prefix, sys.executable, tmp_path / "job.py", env=env)

    return start


def test_expect_hits_with_triton(root, triton_site, version):
    env = {"PYTHONPATH": triton_site(version), "TRITON_CACHE_DIR": root}
    cold, warm = (run(*EXPECT_HITS, *COMPILE, "add_one", env=env) for _ in range(2))
    assert (cold.returncode, warm.returncode) == (1, 0)
    assert "Triton kernel add_one" in cold.stderr
    assert "cachedoctor: Nothing compiled: 1 Triton kernel hit.\n" in warm.stderr
    assert not any(root.glob(RECORDS))


def test_expect_hits_with_torch_compile(cpu_job):
    assert cpu_job.start(prefix=EXPECT_HITS).returncode == 0
    cold = cpu_job.start(model="mixed", prefix=EXPECT_HITS)
    assert cold.returncode == 1
    assert "C++ kernel cpp_fused_" in cold.stderr and "<lambda> (cpu_model.py:" in cold.stderr


def test_expect_hits_fails_a_job_whose_cache_is_off(cpu_job):
    done = cpu_job.start(prefix=EXPECT_HITS, TORCHINDUCTOR_FX_GRAPH_CACHE=0)
    assert json.loads(done.stdout)["compiles"] == 0
    assert done.returncode == 1 and "disabled  torch._inductor.config.fx_graph_cache" in done.stderr


@pytest.mark.slow
def test_expect_hits_fails_a_bypass_that_builds_no_kernel(script):
    text = """
torch._inductor.config.post_grad_custom_post_pass = lambda graph: None
torch.compile(lambda x: x @ x)(torch.ones(4, 4))
"""
    done = script("import torch._inductor.config" + text, EXPECT_HITS)
    assert done.returncode == 1 and "bypass  Unsupported post grad custom pass" in done.stderr


@pytest.mark.slow
def test_expect_hits_passes_a_job_that_hits_from_a_blob(script, tmp_path):
    call = "torch.compile(lambda x: x @ x)(torch.ones(4, 4))\n"
    blob = {"BLOB": tmp_path / "blob"}
    save = "open(os.environ['BLOB'], 'wb').write(torch.compiler.save_cache_artifacts()[0])"
    assert script(call + save, (), **blob).returncode == 0
    load = "torch.compiler.load_cache_artifacts(open(os.environ['BLOB'], 'rb').read())\n"
    done = script(load + call, EXPECT_HITS, **blob, TORCHINDUCTOR_CACHE_DIR=tmp_path / "new")
    assert done.returncode == 0 and "1 graph hit" in done.stderr, done.stderr


def test_it_says_when_a_hit_depended_on_the_hook(root, tmp_path, triton_env):
    job = [*COMPILE, "add_one", name_of(140)]
    assert run(*job, env=triton_env).returncode == 0
    assert "hook" not in run(*EXPECT_HITS, *job, env=triton_env).stderr
    fix(root, max_name=143)
    assert "1 hit depended on the hook" in run(*EXPECT_HITS, *job, env=triton_env).stderr
    moved = triton_env | {"TRITON_CACHE_DIR": root.rename(tmp_path / "moved")}
    as_it_is = [*CLI, "run", "--no-repair", "--expect-hits", "--"]
    assert "2 hits depended on the hook" in run(*as_it_is, *job, env=moved).stderr
    assert_causes(report_of(run(*WHY, *job, env=moved))["misses"], ["lost .*another root"])


@pytest.mark.parametrize(
    "pattern, damage, layer",
    [("fxgraph/*/*/*", cut, "fx"), ("fxgraph", shutil.rmtree, "fx"), ("*.main.so", None, "cpp")],
)
def test_lost_entries(cpu_job, pattern, damage, layer):
    path = one(cpu_job.root, pattern)
    damage(path) if damage else path.unlink()
    (miss,) = report_of(cpu_job.start(prefix=WHY))["misses"]
    assert (miss["layer"], miss["verdict"]) == (layer, "lost")


def test_a_removed_kernel_is_lost_if_a_record_knows_it(root, triton_env):
    assert_causes(report_of(run(*WHY, *COMPILE, "add_one", env=triton_env))["misses"], ["new"])
    shutil.rmtree(one(root, "*.cubin").parent)
    assert_causes(report_of(run(*WHY, *COMPILE, "add_one", env=triton_env))["misses"], ["lost .*"])


@pytest.mark.compiler
def test_a_cache_that_was_filled_without_records(filled):
    cache = filled("triton", "3.6.0").restore(recorded=False)
    assert_causes(cache.why("num_warps")["misses"], ["changed num_warps: 4 -> 8"])
    (miss,) = cache.restore(recorded=False).why("comment")["misses"]
    assert miss["changes"] == [] and "--record" in miss["advice"]


def test_a_job_is_not_its_own_past_once_its_records_are_merged(root, triton_env):
    records = root / ".runtime_cache_bundle.cachedoctor"
    crowd = 'for n in $(seq 10 49); do echo > "$0/$n-0123456789ab.use"; done'
    steps = f'"$@" one; {crowd}; touch -d "1 hour ago" "$0"/*; "$@" two'
    report = report_of(run(*WHY, "sh", "-c", steps, records, *COMPILE, env=triton_env))
    assert len(list(records.glob("*.use"))) == 2
    assert [miss["verdict"] for miss in report["misses"]] == ["new", "new"]


def test_hits_are_unproven_if_the_recorder_cannot_write(mount, judges, root, triton_env):
    judges().fill(root, "add_one")
    scratch = mount("tmpfs", options="size=64k")
    job = [
        "sh",
        "-c",
        'cat /dev/zero > "$TMPDIR/filler"; TMPDIR=/tmp "$@"',
        "sh",
        *COMPILE,
        "other",
    ]
    done = run(*EXPECT_HITS, *job, env=triton_env | {"TMPDIR": scratch})
    assert (done.returncode, done.stdout) == (2, "MISS\n") and "unproven" in done.stderr


def test_ranks_are_seen_and_share_one_miss(triton_env):
    ranks = ["sh", "-c", 'RANK=0 "$@" & RANK=1 "$@"; wait', "sh", *COMPILE, "add_one"]
    env = triton_env | {"TRITON_ALWAYS_COMPILE": 1}
    (miss,) = report_of(run(*WHY, *ranks, env=env))["misses"]
    assert (miss["verdict"], miss["ranks"]) == ("disabled", [0, 1])


@pytest.mark.slow
def test_recording_changes_no_key_and_dynamo_sees_no_frame_of_ours(cpu_job, script):
    assert cpu_job.report(prefix=[*CLI, "run", "--record", "--"]) == WARM
    text = """
@torch.compile(backend="eager")
def function(x):
    x = x + 1
    open(__file__).close()
    import wave
    return x * 2
function(torch.ones(2))
print(torch._dynamo.utils.counters["frames"]["total"])
"""
    assert script("import torch._inductor.codecache" + text).stdout == script(text, ()).stdout != ""


def test_no_secret_is_shown_or_stored(script, cpu_job):
    text = """
import torch._inductor.config
torch._inductor.config.aot_inductor.metadata = {"token": os.environ["TORCH_MY_TOKEN"]}
torch.compiler.config.cache_key_tag = os.environ["TORCH_MY_TOKEN"]
function = torch.compile(lambda x, word: x @ x if word == "" else x.t() @ x)
for word in (os.environ["TORCH_MY_TOKEN"], "other"):
    function(torch.ones(4, 4), word)
"""
    done = script(text, TORCH_MY_TOKEN="sk-0123456789")
    assert "recompile" in done.stderr and "word == '...'" in done.stderr
    keys = b"".join(
        gzip.decompress(p.read_bytes()) for p in cpu_job.root.glob(".cachedoctor/*.key")
    )
    assert b"$TORCH_MY_TOKEN" in keys
    uses = b"".join(path.read_bytes() for path in cpu_job.root.glob(".cachedoctor/*.use"))
    assert b"0123456789" not in done.stderr.encode() + uses and b"sk-0123456789" not in keys


@pytest.mark.slow
def test_no_secret_is_shown_from_an_entry_without_records(script, cpu_job):
    text = """import torch._inductor.config
torch._inductor.config.aot_inductor.metadata = {"token": os.environ["HF_TOKEN"]}
torch.compile(lambda x: x @ x)(torch.ones(4, 4))
"""
    assert script(text, (), HF_TOKEN="hf_OLD").returncode == 0
    shown = script(text, HF_TOKEN="hf_NEW").stderr + cli("why", cpu_job.root).stdout
    assert shown.count("aot_inductor.metadata") == 2 and "hf_" not in shown


@pytest.mark.slow
def test_the_nearest_sibling_a_mode_and_a_batch_size_across_a_graph_break(script):
    text = """
def function(x, w):
    y = x @ w
    torch._dynamo.graph_break()
    return y.t() @ y
width, rows = int(os.environ.get("WIDTH", 4)), int(os.environ.get("ROWS", 8))
mode = os.environ.get("MODE")
torch.compile(function, mode=mode)(torch.ones(rows, width), torch.ones(width, width))
"""
    assert script(text).returncode == script(text, WIDTH=6).returncode == 0
    misses = report_of(script(text, ROWS=16))["misses"]
    assert_causes(misses, [r"changed the shape of x: \[8, 4\] -> \[16, 4\]"])
    assert misses[1]["name"].startswith("function, after a graph break at line 6 (job.py")
    misses = report_of(script(text, MODE="max-autotune-no-cudagraphs"))["misses"]
    assert_causes(
        misses, [r"changed torch\.compile.mode=.*: default -> max-autotune-no-cudagraphs"]
    )


@pytest.mark.slow
def test_expect_hits_fails_a_graph_that_is_compiled_with_no_lookup(script):
    """As an export of AOTInductor's is. It stops short of the slow build."""
    text = """import torch._inductor.graph
torch._inductor.graph.GraphLowering.run = lambda *_: os._exit(0)
x = torch.ones(4, 4)
torch._inductor.aot_compile(torch.export.export(torch.nn.ReLU(), (x,)).module(), (x,))
"""
    done = script(text, EXPECT_HITS)
    assert done.returncode == 1 and "without a lookup" in done.stderr


def test_a_watched_job_inside_a_watched_job(triton_env):
    assert run(*EXPECT_HITS, *WHY, *COMPILE, "add_one", env=triton_env).returncode == 1


def test_a_job_that_fails_on_a_hit_is_sent_to_scan(judges, root, triton_env):
    judges().fill(root, "add_one")
    cut(one(root, "add_one.json"))
    done = cli("why", "--", *COMPILE, "add_one", env=triton_env)
    assert done.returncode == 1 and f"`cachedoctor scan {root}`" in done.stderr


def test_a_global_that_a_called_function_reads(tmp_path, triton_env):
    job = tmp_path / "job.py"
    source = (WORKLOADS / "vary_triton.py").read_text()
    job.write_text(source.replace(" + STEP, i", ", i").replace("return v * 2", "return v * STEP"))
    for variant in ("base", "global_constexpr"):
        done = run(
            *WHY, sys.executable, job, env=triton_env | {"VARIANT": variant, "TMPDIR": tmp_path}
        )
    assert_causes(report_of(done)["misses"], ["changed the global STEP: 1 -> 5"])


def test_an_unknown_torch_is_named_and_its_job_runs(tmp_path):
    """A stand-in for a torch to come, in which all that the recorder wraps has changed."""
    for module in ("_logging/_internal", "_inductor/codecache", "_dynamo/eval_frame"):
        (tmp_path / "torch" / module).parent.mkdir(parents=True)
        (tmp_path / "torch" / f"{module}.py").write_text("")
    (tmp_path / "torch/__init__.py").write_text("__version__ = '3.0.0'")
    code = "import torch._logging._internal, torch._inductor.codecache, torch._dynamo.eval_frame"
    done = cli("why", "--", sys.executable, "-c", code + "; exit(7)", env={"PYTHONPATH": tmp_path})
    assert done.returncode == 7 and "torch 3.0.0 is unknown to the recorder" in done.stderr


def test_the_job_keeps_its_streams_and_its_sitecustomize(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('theirs')")
    (tmp_path / "report").write_text("an earlier report\n" * 100)
    job = [sys.executable, "-c", "import os; print(os.environ.get('TRITON_CACHE_MANAGER'))"]
    done = cli("why", "--output", tmp_path / "report", "--", *job, env={"PYTHONPATH": tmp_path})
    assert (done.returncode, done.stdout, done.stderr) == (0, "theirs\ntheirs\nNone\n", "")
    assert (tmp_path / "report").read_text().startswith("No compile was seen.")


def test_a_job_that_cannot_be_watched():
    job = [sys.executable, "-I", "-c", ""]
    assert run(*EXPECT_HITS, *job).returncode == 2
    done = cli("why", "--", *job)
    assert done.returncode == 0 and "could be watched" in done.stderr


def test_a_report_on_standard_output_follows_the_jobs_own(tmp_path):
    command = [*CLI, "why", "--output", "/dev/stdout", "--", sys.executable, "-c", "print('job')"]
    run("sh", "-c", '"$@" > "$0"', tmp_path / "log", *command)
    assert (tmp_path / "log").read_text().startswith("job\nNo compile was seen.")


def test_a_job_that_is_interrupted_in_a_compile_is_not_said_to_save_nothing(script):
    done = script(
        "import signal, torch._inductor.compile_fx as inductor\n"
        "inductor.fx_codegen_and_compile = lambda *a, **k: signal.raise_signal(signal.SIGINT)\n"
        "torch.compile(lambda x: x.cos() * 3)(torch.ones(4))\n"
    )
    report = json.loads(done.stderr.splitlines()[-1])
    assert done.returncode == 130 and "exited with 130" in report["notes"][-1]
    assert [miss["verdict"] for miss in report["misses"]] == ["new"]


def test_a_job_that_fails_before_a_lookup_is_not_told_to_change_its_options():
    done = run(*WHY, sys.executable, "-c", "raise KeyboardInterrupt")
    (note,) = json.loads(done.stderr.splitlines()[-1])["notes"]
    assert "exited with 130" in note and "PYTHONPATH" not in note


@pytest.mark.slow
def test_a_setting_that_broke_an_earlier_job_is_not_advised(script):
    text = """
def shifted(x):
    return (x.sin() + float(os.environ["SHIFT"])).relu()
torch.compile(shifted)(torch.ones(8))
"""
    assert script(text, prefix=(), SHIFT=1).returncode == 0
    assert script(text, SHIFT=2, CXX="/nowhere").returncode == 1
    done = script(text, SHIFT=3)
    (miss,) = report_of(done)["misses"]
    assert miss["verdict"] == "changed" and "/nowhere" not in done.stderr
    assert "another size or constant" in miss["advice"]


@pytest.mark.slow
def test_a_job_that_dies_of_a_damaged_library_is_sent_to_scan(cpu_job):
    for library in cpu_job.root.rglob("*.so"):
        if not library.name.endswith(".main.so"):
            library.write_bytes(b"")
    done = cpu_job.start(prefix=WHY)
    report = json.loads(done.stderr.splitlines()[-1])
    assert done.returncode == 1 and f"`cachedoctor scan {cpu_job.root}`" in report["notes"][-1]
    assert not any("at every start" in miss["advice"] for miss in report["misses"])


def test_a_report_that_cannot_be_written_is_not_lost():
    done = cli("why", "--output", "/dev/full", "--", sys.executable, "-c", "exit(3)")
    assert done.returncode == 2 and "exited with 3" in done.stderr
    assert "/dev/full" in done.stderr and "Traceback" not in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("goes_on", [True, False])
def test_a_compile_that_fails_is_called_so(script, goes_on):
    text = f"torch._dynamo.config.suppress_errors = {goes_on}\n"
    text += "torch.compile(lambda x: x.exp() - 7)(torch.ones(4))\n"
    for _ in range(2):
        done = script(text, CXX="/nowhere")
        (miss,) = json.loads(done.stderr.splitlines()[-1])["misses"]
        assert (done.returncode, miss["verdict"]) == (int(not goes_on), "failed")
        assert "C++ compiler" in miss["reason"]
    assert script(text, prefix=EXPECT_HITS, CXX="/nowhere").returncode == 1
