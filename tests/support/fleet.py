"""Hosts as saved fingerprints, their caches, and real servers on loopback."""

import base64
import contextlib
import hashlib
import json
import shutil
import socket
import subprocess
import tarfile
import urllib.request

from cachedoctor import Fingerprint, fix, migrate, pull, push
from cachedoctor.archives import streams
from cachedoctor.system.interpreter import Gpu
from tests.support.common import (
    FIXTURES,
    PROJECT,
    as_copied,
    contents,
    edit_json,
    environment,
    wait_until,
)

# The host of the GPU fixtures.
GPU_HOST = Fingerprint(
    platform="linux-x86_64",
    python="3.12",
    glibc="2.39",
    torch="2.11.0+cu128",
    torch_build="bhbxfhoxf5hkmujdjpm36xihaazrhcnnqhkwzuzb2mhe4uyuamb",
    vector_bits=512,
    triton="3.6.0",
    gpus=[Gpu("NVIDIA H200", "sm_90")],
)
MINIO = PROJECT / ".tools/minio/bin/minio"
PASSWORD = "PASSWORD=swordfish"
KEY, SECRET = "dummykey", "dummysecret123"


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def s3_settings(port):
    return {
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "NO_PROXY": "127.0.0.1",
    }


@contextlib.contextmanager
def serving(command, ready_url, **env):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def is_ready():
        assert server.poll() is None, "the server ended"
        with contextlib.suppress(OSError), direct.open(ready_url, timeout=5):
            return True
        return False

    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(list(map(str, command)), env=environment(**env), **quiet) as server:
        try:
            wait_until(is_ready)
            yield server
        finally:
            server.kill()


@contextlib.contextmanager
def minio(home):
    """Yields its port. It has one bucket, `kernels`."""
    port = free_port()
    (home / "data/kernels").mkdir(parents=True)
    command = [MINIO, "server", home / "data", "--certs-dir", home / "certs", "--quiet"]
    offline = dict.fromkeys(["MINIO_UPDATE", "MINIO_CALLHOME_ENABLE", "MINIO_BROWSER"], "off")
    with serving(
        [*command, "--address", f"127.0.0.1:{port}"],
        f"http://127.0.0.1:{port}/minio/health/cluster",
        MINIO_ROOT_USER=KEY,
        MINIO_ROOT_PASSWORD=SECRET,
        **offline,
    ):
        yield port


def kernels_in(root, numbers):
    """Real entries under keys of their own, one for each number."""
    (model,) = (FIXTURES / "caches/triton-3.6.0").iterdir()
    for number in numbers:
        digest = hashlib.sha256(b"%d" % number).digest()
        entry = shutil.copytree(model, root / base64.b32encode(digest).decode().rstrip("="))
        edit_json(entry / "add_one.json", lambda fields, d=digest: fields.update(hash=d.hex()))
        children = {p.name: str(p) for p in entry.iterdir() if not p.name.startswith("__grp__")}
        (entry / "__grp__add_one.json").write_text(json.dumps({"child_paths": children}))
    return root


def through(form, source, new, home, **host):
    """Ship a cache to `new` in one form, with the source gone before it arrives."""
    if form == "store":
        assert push(source, f"file://{home}/store", **host).exit_code() == 0
        shutil.rmtree(source)
        return pull(f"file://{home}/store", new, **host)
    assert migrate(source, home / f"{form}.packed", form=form).exit_code() == 0
    shutil.rmtree(source)
    return migrate(home / f"{form}.packed", new)


def shipped_files(stored):
    """What the frozen archive, image and store hold, as a copy of them has it."""
    plain = stored / "plain"
    plain.mkdir(exist_ok=True)
    with (
        streams._zstd().open(stored / "cache.tar.zst") as file,
        tarfile.open(fileobj=file) as archive,
    ):
        archive.extractall(plain, filter="data")
    (plain / ".cachedoctor.index.json").unlink()
    fix(plain, for_root="/opt/cache", no_undo=True)
    assert contents(plain) == json.loads((stored / "files.json").read_text())
    return as_copied(plain)
