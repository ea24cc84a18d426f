"""Run the `console` blocks of the manual, so that they show what the commands print.

A block follows a comment such as `<!-- scene: crashed -->`, which names the function below that
prepares its home folder. A page's blocks of one scene run in order, in the same folder.
"""

import contextlib
import json
import os
import re
import secrets
import shutil
import subprocess
import sys
import time
from pathlib import Path

from tests.support.common import (
    FIXTURES,
    PROJECT,
    WORKLOADS,
    age,
    cut,
    environment,
    unpack,
)
from tests.support.fleet import GPU_HOST

PAGES = [PROJECT / "README.md", *sorted((PROJECT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^(<!-- scene: (\w+) -->\n```console\n)(.*?)(?=^```)", re.M | re.S)
SHOWN_HOME = "/home/user"
# Cache folders are set by each scene, and a GPU would change what the commands say.
_UNSET = ("TRITON_CACHE_DIR", "TRITON_HOME", "VLLM_CACHE_ROOT", "XDG_CACHE_HOME", "XDG_STATE_HOME")
_DIFFERS_BETWEEN_RUNS = (
    r"\d{4}-\d\d-\d\d( \d\d:\d\d(:\d\d)?)?",
    r"(?<= )-(?= )",
    r"Python [\d.]+",
    r"[\d.]+ (s|B|KiB|MiB|GiB)\b",
    r"\b[a-z2-7]{51,52}\b",
    r"\d+ runs, with logs in \S+",
)


def shell(home, line):
    """What a line prints, on either stream, in a terminal of 100 columns."""
    env = environment(
        **dict.fromkeys((*_UNSET, "CACHEDOCTOR_STATE_DIR", "FORCE_COLOR")),
        HOME=home,
        TMPDIR=home / ".tmp",
        TORCHINDUCTOR_CACHE_DIR=home / "cache",
        TORCHINDUCTOR_CPP_CACHE_PRECOMPILE_HEADERS=0,
        CUDA_VISIBLE_DEVICES="",
        CACHEDOCTOR_PAUSE=0,
        CACHEDOCTOR_VECTOR_BITS="any",
        COLUMNS=100,
        PATH=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        PYTHONWARNINGS="ignore",
    )
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    done = subprocess.run(["bash", "-c", line], cwd=home, env=env, **streams)
    assert done.returncode in (0, 1), f"{line}\n{done.stdout}"
    return done.stdout


def _place(fixture, root):
    """As if its last file had been written a minute ago. `why` needs the order of the others."""
    unpack(fixture, root.parent / ".tmp").rename(root)
    times = {path: path.stat().st_mtime for path in root.rglob("*")}
    shift = time.time() - 60 - max(times.values())
    for path, then in times.items():
        os.utime(path, (then + shift, then + shift))


def moved(home):
    """A cache from an H200, copied here with no care for its paths."""
    _place("inductor-two-precisions", home / "cache")


def healthy(home):
    moved(home)
    shell(home, "cachedoctor fix cache --no-undo")


def crashed(home):
    """A job was killed while it wrote a manifest, and the next one has left `job.log`."""
    healthy(home)
    cut(min(home.glob("cache/triton/0/*/__grp__*")), 0)
    shutil.copy(FIXTURES / "logs/05-empty-manifest.txt", home / "job.log")


def damaged(home):
    crashed(home)
    cut(max(home.glob("cache/triton/0/*/*.cubin")))


def long_names(home):
    _place("inductor-losses", home / "cache")
    shell(home, "cachedoctor fix cache --no-undo")


def idle(home):
    """Plain Triton kernels that were compiled 40 days ago."""
    _place("gpu-kernels", home / "cache")
    shell(home, "cachedoctor fix cache --no-undo")
    age(home / "cache", 40)


def fleet(home):
    """Another node has pushed the same kernels to `store`, except for `matmul`."""
    idle(home)
    shell(home, "cachedoctor migrate cache other && cachedoctor prune other --kernel 'matmul*'")
    shell(home, "cachedoctor push other store")
    (home / "node.json").write_text(json.dumps(GPU_HOST.to_json()))


def trained(home):
    """The real torch has run `train.py` once."""
    shutil.copy(WORKLOADS / "net.py", home / "train.py")
    shell(home, "python train.py")


def edited(home):
    """The real torch has cached a backward, which has been edited since."""
    shutil.copy(WORKLOADS / "stale_backward.py", home / "check_gradient.py")
    shell(home, "python check_gradient.py 2")


NEED_TORCH = (trained, edited)
SCENES = {
    scene.__name__: scene
    for scene in (healthy, crashed, damaged, long_names, idle, fleet, *NEED_TORCH)
}


@contextlib.contextmanager
def _staged(scene):
    # Lines wrap as they are shown only if the real path is as long as the one that is shown.
    home = Path("/tmp", secrets.token_hex(8)[: len(SHOWN_HOME) - len("/tmp/")])
    home.mkdir()
    try:
        (home / ".tmp").mkdir()
        SCENES[scene](home)
        yield home
    finally:
        shutil.rmtree(home)


def scenes_of(text):
    return list(dict.fromkeys(block[2] for block in BLOCK.finditer(text)))


def played(text, scene):
    """A page, with fresh output in the blocks of one scene."""

    def play(block):
        if block[2] != scene:
            return block[0]
        lines = re.findall(r"^\$ (.*)", block[3], re.M)
        output = "".join(f"$ {line}\n{shell(home, line)}" for line in lines)
        return block[1] + output.replace(str(home), SHOWN_HOME)

    with _staged(scene) as home:
        return BLOCK.sub(play, text)


def comparable(text, scene):
    """The words of a page, without the times, sizes and hashes that differ between machines."""
    text = " ".join(text.split())
    # The rows of the account, their order and their cures all follow from times.
    text = re.sub(r"(?<=the job's own work:).*?(?=The job used)", "", text)
    if SCENES[scene] in NEED_TORCH:
        # torch builds a probe for each set of vector instructions that the processor has.
        text = re.sub(r"\d+ files", "# files", text)
    return re.sub("|".join(_DIFFERS_BETWEEN_RUNS), "#", text).split()
