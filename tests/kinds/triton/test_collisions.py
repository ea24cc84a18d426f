"""Each kind of collision."""

import base64
import json
import shutil

import pytest

from cachedoctor import fix, migrate, scan, undo
from cachedoctor.hook.cachedoctor_hook import key_for
from tests.support.common import (
    cli,
    contents,
    edit_json,
    name_of,
    one,
    place_fixture,
    rules,
    snapshot,
)


def add_second_kernel(entry, stem):
    """A copy of `add_one` under another name, in the same key directory."""
    for path in list(entry.glob("*add_one.*")):
        data = path.read_bytes()
        if path.name.startswith("__grp__"):
            data = data.replace(b"add_one", json.dumps(stem)[1:-1].encode())
        (entry / path.name.replace("add_one", stem)).write_bytes(data)


def twin_key(entry):
    """A sound entry whose key differs from this Triton 3.2 key in one letter's case."""
    at = next(index for index, letter in enumerate(entry.name) if letter.isalpha())
    key = entry.name[:at] + entry.name[at].swapcase() + entry.name[at + 1 :]
    twin = shutil.copytree(entry, entry.with_name(key))
    digest = base64.urlsafe_b64decode(key + "=").hex()
    assert key_for(digest, key) == key
    edit_json(twin / "add_one.json", lambda m: m.update(hash=digest, num_warps=8))
    manifest = one(twin, "__grp__*")
    manifest.write_text(manifest.read_text().replace(entry.name, key))
    return twin


def test_keys_that_differ_in_case(root):
    entry = place_fixture("triton-3.2.0", root)
    kept, dropped = sorted([entry, twin_key(entry)])
    before = snapshot(root)
    assert scan(root).findings == []
    assert rules(scan(root, target="windows")) == {"name-collision"}
    report = fix(root, target="windows")
    assert kept.name in report.actions[0].message and report.findings == []
    assert (len(contents(kept)), len(contents(dropped))) == (7, 0)
    undo(root)
    assert snapshot(root) == before


def test_file_names_that_differ_in_case(root, judges):
    judges().fill(root, "add_one")
    add_second_kernel(one(root, "*.cubin").parent, "ADD_ONE")
    assert scan(root).findings == []
    assert rules(scan(root, target="macos")) == {"name-collision"}
    assert rules(fix(root, target="macos")) == set()
    assert len({name.lower() for name in contents(root)}) == 16
    assert judges(hook=True)(root, "add_one") == "HIT"


def test_file_names_that_differ_in_unicode_form(root, entry):
    add_second_kernel(entry, "caf\xe9")
    add_second_kernel(entry, "cafe\u0301")
    assert scan(root, target="windows").findings == []
    assert rules(scan(root, target="macos")) == {"name-collision"}
    report = fix(root, target="macos")
    assert (rules(report), report.roots[0].kernels) == (set(), 3)


@pytest.mark.parametrize("has_own_files", [True, False])
def test_two_entries_that_claim_one_file(root, judges, has_own_files):
    triton = judges()
    assert triton(root, "add_one", "cuda:80") == "MISS"
    first = one(root, "__grp__*")
    triton.fill(root, "add_one")
    (second,) = set(root.rglob("__grp__*")) - {first}
    shutil.copy(first, second)
    for path in () if has_own_files else list(second.parent.glob("add_one.*")):
        path.unlink()
    assert rules(scan(root)) == {"name-collision"}
    assert fix(root).findings == []
    assert triton(root, "add_one", "cuda:80") == "HIT"
    assert triton(root, "add_one") == ("HIT" if has_own_files else "MISS")


def test_two_manifests_in_one_folder_that_claim_one_file(root, entry):
    before = contents(root)
    children = json.loads(one(entry, "__grp__*").read_text())["child_paths"]
    other = {key.replace("add_one", "a"): value for key, value in children.items()}
    (entry / "__grp__a.json").write_text(json.dumps({"child_paths": other}))
    assert rules(scan(root)) == {"name-collision"}
    assert fix(root).findings == []
    assert contents(root) == before


@pytest.mark.parametrize("kind", ["exfat", "ntfs"])
def test_on_a_real_case_blind_file_system(root, mount, judges, kind):
    blind = mount(kind)
    twin_key(place_fixture("triton-3.2.0", root))
    judges().fill(root, "MixedCase", name_of(140, "Long"))
    report = migrate(root, blind)
    # These mounts let every user write.
    assert (rules(report), report.roots[0].kernels) == ({"name-collision", "dir-untrusted"}, 3)
    assert judges()(blind, "MixedCase") == "HIT"

    # exFAT has no hard links, and this NTFS mount lists every name in lower case.
    before = contents(blind)
    assert rules(scan(blind, deep=True)) == {"dir-untrusted"}
    assert fix(blind, max_name=143).exit_code() == 0
    assert judges(hook=True)(blind, name_of(140, "Long")) == "HIT"
    undo(blind)
    assert contents(blind) == before
    one(blind, "__grp__[Mm]ixed*").unlink()
    assert rules(fix(blind)) == {"dir-untrusted"}
    assert judges()(blind, "MixedCase") == "HIT"


def test_prune_takes_both_kernels_of_one_folder(root, entry):
    add_second_kernel(entry, "second")
    assert cli("prune", root, "--kernel", "add_one").returncode == 0
    assert contents(root) == {}
