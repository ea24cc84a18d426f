"""Many nodes at once, commands that are killed, and stores that fail."""

import contextlib
import hashlib
import itertools
import os
import shutil
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from types import SimpleNamespace

import pytest

from cachedoctor import CacheDoctorError, compact, list_store, pull, push, scan
from cachedoctor.archives import unpacker
from cachedoctor.store import backends, cloud, index
from cachedoctor.system import disk
from tests.support import fleet
from tests.support.common import CLI, cli, contents, environment, one
from tests.support.sampling import sampled

HOST = {"fingerprint": fleet.GPU_HOST}


@pytest.mark.parametrize("store", sampled(["s3", "folder_store"], "s3"), indirect=True)
def test_sixteen_push_while_others_pull_and_one_compacts(store, tmp_path, saved_host):
    host = ["--fingerprint", saved_host]
    first = fleet.kernels_in(tmp_path / "first", range(100, 105))
    push(first, store, **HOST)
    nodes = [fleet.kernels_in(tmp_path / f"node{n}", [0, n + 1, n + 2]) for n in range(16)]
    pushers = [
        subprocess.Popen(
            [*CLI, "push", node, store, *host], env=environment(), stdout=subprocess.PIPE
        )
        for node in nodes
    ]

    def repeat(command):
        for turn in itertools.count():
            is_last = all(pusher.poll() is not None for pusher in pushers)
            command(turn)
            if is_last:
                return

    def pull_once(name):
        def command(turn):
            new = tmp_path / f"{name}{turn}"
            assert cli("pull", store, new, *host).returncode == 0
            assert set(os.listdir(first)) <= set(os.listdir(new))

        return command

    with ThreadPoolExecutor() as pool:
        list(pool.map(repeat, [pull_once("a"), pull_once("b"), lambda turn: compact(store)]))
    assert [(pusher.communicate(), pusher.returncode)[1] for pusher in pushers] == [0] * 16
    report = pull(store, tmp_path / "last", **HOST)
    assert (report.findings, report.roots[0].kernels) == ([], 5 + 18)
    assert list_store(store).fingerprints[0].packs == 1


@pytest.mark.parametrize("step", range(1, 7))
def test_a_compaction_between_any_two_requests_of_a_pull(folder_store, tmp_path, monkeypatch, step):
    for number in (1, 2):
        push(fleet.kernels_in(tmp_path / str(number), [number]), folder_store, **HOST)
    requests = itertools.count(1)

    def interrupted(request):
        def wrapped(*arguments):
            if next(requests) == step:
                compact(folder_store)
            return request(*arguments)

        return wrapped

    for name in ("list", "read"):
        monkeypatch.setattr(
            backends.FolderBackend, name, interrupted(getattr(backends.FolderBackend, name))
        )
    monkeypatch.setattr("cachedoctor.store.packs._AT_ONCE", 1)
    report = pull(folder_store, tmp_path / "new", **HOST)
    assert (report.findings, report.roots[0].kernels) == ([], 2)
    assert list_store(folder_store).fingerprints[0].packs == 1


def test_one_listing_that_misses_both_old_and_new_packs(
    folder_store, root, entry, tmp_path, monkeypatch
):
    push(root, folder_store, **HOST)
    real = backends.FolderBackend.list
    for missed in (0, 1):
        calls = itertools.count()
        monkeypatch.setattr(
            backends.FolderBackend,
            "list",
            lambda self, c=calls, m=missed: [] if next(c) == m else real(self),
        )
        assert pull(folder_store, tmp_path / str(missed), **HOST).transfer.kernels == 1


def test_a_reader_outlasts_a_long_compaction(folder_store, tmp_path, monkeypatch):
    for number in range(30):
        push(fleet.kernels_in(tmp_path / str(number), [number]), folder_store, **HOST)
    doomed = []
    with monkeypatch.context() as patch:
        patch.setattr(backends.FolderBackend, "delete", lambda self, name: doomed.append(name))
        compact(folder_store)
    real = backends.FolderBackend.list

    def then_delete_one(self):
        listed = real(self)
        for name in doomed[:1]:
            self.delete(doomed.pop(doomed.index(name)))
        return listed

    monkeypatch.setattr(backends.FolderBackend, "list", then_delete_one)
    monkeypatch.setattr("time.sleep", lambda seconds: None)
    assert pull(folder_store, tmp_path / "new", **HOST).transfer.kernels == 30


def test_the_limits_count_for_each_pack_and_cost_no_sound_one(folder_store, tmp_path, monkeypatch):
    for number in range(1, 7):
        node = fleet.kernels_in(tmp_path / str(number), [0, 10, 20, 30, number])
        push(node, f"file://{tmp_path}/alone{number}", **HOST)
        shutil.copytree(tmp_path / f"alone{number}", tmp_path / "store", dirs_exist_ok=True)
    monkeypatch.setattr(unpacker, "MAX_MEMBERS", 120)
    assert pull(folder_store, tmp_path / "new", **HOST).transfer.kernels == 10
    assert compact(folder_store).transfer.kernels == 10


@pytest.mark.parametrize("ending", [".tar.zst", ".json.zst"])
def test_one_bad_read_is_not_damage(folder_store, root, entry, tmp_path, monkeypatch, ending):
    push(root, folder_store, **HOST)
    before, real, faults = contents(tmp_path / "store"), backends.FolderBackend.read, [b"noise"]

    def read(self, name):
        return iter([faults.pop()]) if faults and name.endswith(ending) else real(self, name)

    monkeypatch.setattr(backends.FolderBackend, "read", read)
    assert compact(folder_store).actions == [] and contents(tmp_path / "store") == before
    assert not faults


@pytest.mark.parametrize("place", ["\ud800", "x" * 300, "../out", 7])
def test_an_index_that_is_whole_and_wrong(folder_store, root, entry, tmp_path, place):
    push(root, folder_store, **HOST)
    path = one(tmp_path / "store", "*.json.zst")
    old = index.parse(path.read_bytes())
    data = index.render(old._replace(cache=old.cache._replace(place=place)))
    path.unlink()
    stem = path.name.partition(".")[0]
    path.with_name(f"{stem}.{hashlib.sha256(data).hexdigest()}.json.zst").write_bytes(data)
    (fault,) = pull(folder_store, tmp_path / "new", **HOST).findings
    assert fault.rule == "pack-corrupt" and not (tmp_path / "out").exists()


WRITES = ["create", "creating", "link", "replace", "unlink", "make_folder", "remove_folder"]


def killed_at(step, work):
    """Run `work` in a child that dies, with no clean-up, at one of its writes."""
    if (child := os.fork()) == 0:
        calls = itertools.count(1)

        def deadly(write):
            return lambda *arguments: os._exit(9) if next(calls) == step else write(*arguments)

        for name in WRITES:
            setattr(disk, name, deadly(getattr(disk, name)))
        with contextlib.suppress(BaseException):
            work()
            os._exit(0)
        os._exit(1)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    for scratch in os.scandir(os.environ["TMPDIR"]):
        shutil.rmtree(scratch.path)
    assert status in (0, 9)
    return status == 9


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("stride", sampled([1, 5], 5))
@pytest.mark.parametrize("command", ["push", "pull", "compact"])
def test_killed_at_any_write_it_can_be_run_again(tmp_path, command, stride):
    both = fleet.kernels_in(tmp_path / "both", [1, 2])
    push(fleet.kernels_in(tmp_path / "one", [1]), f"file://{tmp_path}/pristine", **HOST)
    if command != "push":
        push(both, f"file://{tmp_path}/pristine", **HOST)
    url, new = f"file://{tmp_path}/store", tmp_path / "new"
    work = {
        "push": lambda: push(both, url, **HOST),
        "pull": lambda: pull(url, new, for_root=both, **HOST),
        "compact": lambda: compact(url),
    }
    for step in itertools.count(1, stride):
        shutil.copytree(tmp_path / "pristine", tmp_path / "store")
        was_killed = killed_at(step, work[command])
        assert scan(new, for_root=both, missing_ok=True).findings == []
        if command != "compact":
            work[command]()
        assert work["pull"]().findings == [] and contents(new) == contents(both), step
        shutil.rmtree(tmp_path / "store")
        shutil.rmtree(new)
        if not was_killed:
            break
    assert step > 10


def test_a_pack_of_several_parts(s3, root, entry, tmp_path, monkeypatch):
    monkeypatch.setattr(cloud, "_PART", 5 << 20)
    with open(entry / "add_one.ptx", "a") as file:
        file.write("// " + os.urandom(6 << 20).hex() + "\n")
    seen = set()
    assert push(root, s3, progress=lambda label, *_: seen.add(label), **HOST).transfer.kernels
    pull(s3, tmp_path / "new", for_root=root, progress=lambda label, *_: seen.add(label), **HOST)
    assert contents(tmp_path / "new") == contents(root)
    assert {"Uploading (MiB)", "Downloading (MiB)"} <= seen


@pytest.mark.parametrize(
    ("bucket", "change", "words"),
    [
        ("kernels", {"AWS_SECRET_ACCESS_KEY": "wrongsecret"}, "the credentials were refused"),
        ("kernels", {"AWS_ACCESS_KEY_ID": "wrongkey"}, "the credentials were refused"),
        ("kernels", {"AWS_SESSION_TOKEN": "wrongsecret\n"}, "AWS_SESSION_TOKEN has a line break"),
        ("absent", {}, "its bucket does not exist"),
        ("dummykey:wrongsecret@kernels", {}, "a login or a query"),
        ("kernels", {"AWS_ENDPOINT_URL": "http://a:wrongsecret@127.0.0.1:9"}, "no plain URL"),
    ],
)
def test_a_refusal_is_explained_and_shows_no_credential(s3, bucket, change, words):
    done = subprocess.run(
        [*CLI, "list", f"s3://{bucket}/x", "--debug"],
        env=environment(**change),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 2 and words in done.stderr.splitlines()[-1]
    for secret in (fleet.KEY, fleet.SECRET, "wrongsecret", "wrongkey"):
        assert secret not in done.stdout + done.stderr


def test_a_store_that_is_down_or_silent(monkeypatch):
    pytest.importorskip("obstore")
    monkeypatch.setattr(cloud, "_SILENCE", timedelta(seconds=0.3))
    monkeypatch.setitem(cloud._RETRIES, "max_retries", 1)
    with pytest.raises(CacheDoctorError, match="does not answer"):
        list_store("s3://kernels/x")
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{silent.getsockname()[1]}")
        with pytest.raises(CacheDoctorError, match="does not answer"):
            list_store("s3://kernels/x")


def test_without_the_extra_a_folder_still_works(folder_store, root, entry, monkeypatch):
    monkeypatch.setitem(sys.modules, "obstore.store", None)
    with pytest.raises(CacheDoctorError, match="pip install obstore"):
        list_store("s3://kernels/x")
    assert push(root, folder_store, **HOST).transfer.kernels == 1


@pytest.mark.parametrize(
    "url",
    [
        "s3:/bucket/x",
        "s3//bucket",
        "host:/store",
        "file://me:hunter2@store",
        "ftp://x/y",
        "s3://",
        "s3://a/../b",
        " ",
    ],
)
def test_a_url_that_names_no_store(root, entry, url):
    with pytest.raises(CacheDoctorError, match=r"file:///FOLDER|empty") as raised:
        push(root, url, **HOST)
    assert "hunter2" not in str(raised.value)


def test_without_keys_no_client_is_made_where_metadata_is_turned_off(monkeypatch):
    made = []
    monkeypatch.setitem(sys.modules, "obstore.store", SimpleNamespace(from_url=made.append))
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    with pytest.raises(CacheDoctorError, match="no credentials were found"):
        list_store("s3://kernels/x")
    assert made == []
