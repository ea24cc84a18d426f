"""Jobs whose misses look like those of another cause."""

import json
import sys

import pytest

from cachedoctor.kinds.vllm import keys
from tests.support.common import CLI, run, validated
from tests.support.jobs import Node

pytestmark = pytest.mark.compiler

WHY = [*CLI, "why", "--format=json", "--"]
# A product of matrices needs no C++ compiler, and so is quick.
SQUARE = "torch.compile(lambda x: x @ x)(torch.ones(8, 8))\n"


class Jobs:
    def __init__(self, home, triton=None):
        self.node = Node(home, triton, TORCHINDUCTOR_COMPILE_THREADS=1, PYTHONDONTWRITEBYTECODE=1)
        self.script = home / "job.py"

    def run(self, text, *prefix, **env):
        self.script.write_text(text)
        done = run(
            *prefix, sys.executable, self.script, env=self.node.env | env, cwd=self.node.home
        )
        assert done.returncode == 0, done.stderr
        return done.stderr

    def why(self, text, *prefix, **env):
        return validated(json.loads(self.run(text, *WHY, *prefix, **env).splitlines()[-1]))

    def verdicts(self, text, *prefix, **env):
        return [miss["verdict"] for miss in self.why(text, *prefix, **env)["misses"]]


@pytest.fixture
def jobs(tmp_path):
    return Jobs(tmp_path)


@pytest.mark.slow
def test_ranks_that_start_together_lose_nothing(jobs):
    text = """
import os, time, torch, torch._inductor.compile_fx as compiler
rank, compile_graph = int(os.environ["RANK"]), compiler.fx_codegen_and_compile
def once_both_have_missed(*arguments, **options):
    open(f"missed-{rank}", "w").close()
    while not os.path.exists(f"missed-{1 - rank}"):
        time.sleep(0.1)
    time.sleep(rank)
    return compile_graph(*arguments, **options)
compiler.fx_codegen_and_compile = once_both_have_missed
"""
    ranks = ["sh", "-c", 'RANK=0 "$@" & RANK=1 "$@"; wait', "-"]
    assert jobs.verdicts(text + SQUARE, *ranks) == ["new"]


@pytest.mark.slow
def test_a_restarted_trace_is_no_miss(jobs):
    text = """
import torch
from torch.nn.functional import layer_norm, scaled_dot_product_attention
class Net(torch.nn.Module):
    small = 1e-5
    def forward(self, x):
        x = layer_norm(x, (4,), eps=self.small)[None, None]
        return scaled_dot_product_attention(x, x, x, scale=self.small)
torch.compile(Net(), dynamic=True)(torch.ones(3, 4, requires_grad=True)).sum().backward()
"""
    jobs.run(text)
    report = jobs.run(text, *CLI, "why", "--")
    assert report.startswith("Nothing compiled: 2 graphs hit.") or "\nNothing compiled: 2" in report
    assert "threw 1 attempt away" in report


def test_a_late_blob_and_a_swapped_root_are_named(jobs, tmp_path):
    blob = "import torch\n" + SQUARE + "{}\n"
    jobs.run(blob.format("open('blob', 'wb').write(torch.compiler.save_cache_artifacts()[0])"))
    late = blob.format("torch.compiler.load_cache_artifacts(open('blob', 'rb').read())")
    assert jobs.verdicts(late, TORCHINDUCTOR_CACHE_DIR=tmp_path / "new") == ["late"]
    swap = "import os, torch\nos.environ['TORCHINDUCTOR_CACHE_DIR'] = os.path.abspath('own')\n"
    report = jobs.why(swap + SQUARE)
    (miss,) = report["misses"]
    assert miss["verdict"] == "elsewhere" and str(tmp_path / "inductor") in miss["reason"]
    assert report["folders"] == [str(tmp_path / "own")]


LIBRARY = """
import functools, torch
__version__ = "{version}"
def checked(method):
    @functools.wraps(method)
    def wrapper(*args, **kwargs):
        return method(*args, **kwargs).t()
    return wrapper
class First(torch.nn.Module):
    @checked
    def forward(self, x):
        return {first}
class Second(torch.nn.Module):
    @checked
    def forward(self, x):
        y = x @ x @ x
        return y @ x
"""


def install(jobs, version, first="x @ x @ x"):
    (jobs.node.home / "zoo").mkdir(exist_ok=True)
    (jobs.node.home / "zoo/__init__.py").write_text(LIBRARY.format(version=version, first=first))


def model(name):
    return f"import torch, zoo\ntorch.compile(zoo.{name}())(torch.ones(8, 8))\n"


@pytest.mark.slow
def test_another_model_is_no_edit_of_this_one(jobs):
    install(jobs, "1.0")
    jobs.why(model("First"))
    assert jobs.verdicts(model("Second")) == ["new"]


@pytest.mark.slow
def test_a_changed_package_comes_first_with_the_last_version_that_hit(jobs):
    for version in ("1.0", "1.1"):
        install(jobs, version)
        jobs.why(model("First"))
    install(jobs, "2.0", first="x @ x @ x.t()")
    report = jobs.run(model("First"), *CLI, "why", "--")
    assert "zoo 1.1 -> 2.0 since the last good run. 1 graph compiled again. One cause" in report


@pytest.mark.slow
def test_the_version_that_another_job_ran_is_neither_blamed_nor_trusted(jobs):
    def changes(text):
        (miss,) = jobs.why(text)["misses"]
        return [(change["part"], change["after"]) for change in miss["changes"]], miss["advice"]

    edited = "x @ x @ x.t()"
    for name, version in (("First", ["1.0"]), ("Second", ["2.0", edited])):
        install(jobs, *version)
        jobs.why(model(name))
    install(jobs, "1.0")
    assert changes(model("First").replace("8", "4"))[0] == [("the shape of args[1]", "[4, 4]")]
    install(jobs, "2.0", edited)
    jobs.why(model("Second"))
    assert changes(model("First"))[0] == [("zoo", "2.0")]
    install(jobs, "3.0", edited)
    found, advice = changes(model("Second").replace("8", "4"))
    assert found == [("zoo", "3.0"), ("the shape of args[1]", "[4, 4]")] and "Either" in advice


@pytest.mark.slow
def test_each_graph_of_a_function_is_compared_with_its_own_earlier_form(jobs):
    text = """
import torch
step = torch.compile(lambda x, past: x @ past, dynamic=False)
for tokens in (5, 1):
    step(torch.ones(tokens, 8), torch.ones(8, {}))
"""
    cold = jobs.run(text.format(12), *CLI, "why", "--")
    assert "2 graphs compiled. 2 causes" in cold and "mark_dynamic" not in cold
    compiled = [miss for miss in jobs.why(text.format(14))["misses"] if miss["compiled"]]
    assert [miss["changes"][0]["after"] for miss in compiled] == ["[8, 14]"] * 2


@pytest.mark.slow
def test_a_size_that_cannot_be_dynamic_is_a_failure_and_no_edit(jobs):
    text = """
import contextlib, torch
def square(x):
    size = x.shape[0]
    return x.view(size, 8).t() @ weight
weight, x = torch.ones(8, 8), torch.ones(8, 8)
{}
with contextlib.suppress(Exception):
    torch.compile(square)(x)
"""
    jobs.why(text.format(""))
    assert jobs.verdicts(text.format("torch._dynamo.mark_dynamic(x, 0)")) == ["failed"]


@pytest.mark.slow
def test_the_variable_for_threads_is_named_and_no_function(jobs):
    jobs.run("import torch\n" + SQUARE, OMP_NUM_THREADS=2)
    report = jobs.run("import torch\n" + SQUARE, *CLI, "why", "--", OMP_NUM_THREADS=1)
    assert "OMP_NUM_THREADS: 2 -> 1" in report and "set_num_threads" not in report


KERNEL = """
import triton, triton.language as tl
from triton.backends.compiler import GPUTarget
@triton.jit
def fill(x, STEP: tl.constexpr):
    tl.store(x, {stored})
for step in {steps}:
    source = triton.compiler.ASTSource(fill, {{"x": "*i32", "STEP": "constexpr"}}, {{"STEP": step}})
    triton.compile(source, target=GPUTarget("cuda", 90, 32))
"""


@pytest.mark.parametrize(("stored", "is_in_vain"), [("1", True), ("STEP", False)])
def test_a_constant_that_is_new_at_each_step_is_one_cause(tmp_path, stored, is_in_vain):
    jobs = Jobs(tmp_path, "3.6.0")
    for steps in (range(5), range(5, 10)):
        misses = jobs.why(KERNEL.format(stored=stored, steps=steps))["misses"]
        ((verdict, reason),) = {(miss["verdict"], miss["reason"]) for miss in misses}
        assert verdict == "churn" and "STEP" in reason and ("all the same" in reason) == is_in_vain


def test_a_few_block_sizes_are_no_churn(tmp_path):
    text = KERNEL.format(stored="STEP", steps=[16, 32, 64, 128])
    assert "churn" not in Jobs(tmp_path, "3.6.0").verdicts(text)


def test_a_vllm_model_that_saves_no_handles_is_a_hit(jobs, tmp_path):
    """The stand-in has the frame that the recorder reads, as vLLM 0.36 has no build for the CPU."""
    (tmp_path / "vllm/compilation").mkdir(parents=True)
    (tmp_path / "vllm/envs.py").write_text("VLLM_DISABLE_COMPILE_CACHE = False")
    (tmp_path / "vllm/compilation/backends.py").write_text("""
import os, vllm.envs
class Backend:
    class compiler_manager:
        use_aot_compile = False
    def __call__(self, local_cache_dir):
        os.makedirs(local_cache_dir)
""")
    text = "import torch._inductor.codecache, vllm.compilation.backends as b\n"
    report = jobs.why(text + f"b.Backend()('{tmp_path}/0123456789/rank_0_0/backbone')")
    assert (report["misses"], report["layers"]) == ([], {"vllm": {"lookups": 1, "hits": 1}})


def test_each_source_file_of_a_later_vllm_is_a_part():
    factor = {"files": [{"path": "/models/llama.py", "hash": "0f"}]}
    assert dict(keys._flattened("code", factor)).keys() == {"code_hash[/models/llama.py]"}
