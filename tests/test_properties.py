"""Seeded properties of the readers, and the laws of `fix` and `undo`."""

import contextlib
import io
import json
import os
import pickle
import pickletools
import random
import shutil
import tarfile

import pytest

from cachedoctor import fix, scan, undo
from cachedoctor.cache import tunableop
from cachedoctor.cache.roots import Root
from cachedoctor.formats import pickles
from cachedoctor.formats.elf import Elf, ElfError
from cachedoctor.hook.cachedoctor_hook import elf_problem
from cachedoctor.host.limits import TARGETS
from cachedoctor.kinds.inductor import graphs
from cachedoctor.kinds.triton import manifest
from cachedoctor.launch import signatures
from cachedoctor.launch.prepare import from_entry
from cachedoctor.model.finding import Context
from tests.support.common import FIXTURES, age, contents, cut, one, place_fixture, snapshot

CACHES = FIXTURES / "caches"


def mutations(data, count, seed=0):
    """These bytes are only ever parsed."""
    generator = random.Random(seed)
    for _ in range(count):
        changed = bytearray(data)
        for _ in range(generator.choice([1, 2, 20])):
            # Headers and tables lie at the two ends.
            at = generator.choice(
                [
                    generator.randrange(64),
                    generator.randrange(len(data)),
                    -generator.randrange(1, min(900, len(data))),
                ]
            )
            changed[at] = generator.choice([0, 0xFF, generator.randrange(256)])
        yield bytes(
            changed[: generator.choice([len(data), len(data), generator.randrange(len(data))])]
        )


def json_value(generator, depth=0):
    keys = [
        "child_paths",
        "k.json",
        "name",
        "hash",
        "target",
        "backend",
        "arch",
        "num_warps",
        "shared",
        "cluster_dims",
        "num_ctas",
        "tensordesc_meta",
    ]
    values = [None, True, -1, 2, 1e999, "", "k.json", "a/b\\c", "cuda", "zz"]
    if depth < 3:
        values.append([json_value(generator, depth + 1) for _ in range(generator.randrange(3))])
        values += [{key: json_value(generator, depth + 1) for key in generator.sample(keys, 2)}] * 3
    return generator.choice(values)


def test_the_manifest_reader():
    generator = random.Random(1)
    shapes = [json.dumps({"child_paths": json_value(generator)}).encode() for _ in range(500)]
    real = one(CACHES / "triton-3.6.0", "__grp__*").read_bytes()
    parsed = [manifest.parse("__grp__k.json", data) for data in [*shapes, *mutations(real, 1500)]]
    assert all(each.problem or each.stem + ".json" in each.members for each in parsed)
    assert {each.problem is None for each in parsed} == {True, False}


def test_any_metadata_gets_a_verdict(root, entry):
    generator, real = random.Random(2), json.loads((entry / "add_one.json").read_text())
    for field in [
        "name",
        "hash",
        "target",
        "num_warps",
        "shared",
        "num_ctas",
        "tensordesc_meta",
        "triton_version",
    ] * 25:
        (entry / "add_one.json").write_text(json.dumps({**real, field: json_value(generator)}))
        assert scan(root, deep=True).roots[0].kernels == 1
        assert (
            len(
                from_entry(
                    Root(str(root), "triton", str(root)),
                    Context(TARGETS["macos"]),
                    True,
                    str(entry),
                )
            )
            == 1
        )


@pytest.mark.parametrize(
    "pattern", ["triton-3.6.0/*/*.cubin", "triton-3.1.0/*/*.cubin", "*-hip/*/*.hsaco"]
)
def test_the_elf_reader(pattern):
    real = one(CACHES, pattern).read_bytes()
    assert all(elf_problem(real[: min(size, 64)], size) for size in range(len(real)))
    accepted = 0
    for data in mutations(real, 1500):
        with contextlib.suppress(ElfError):
            binary = Elf(data)
            binary.symbols(), binary.code_digest()
            signatures.from_cubin(binary, "add_one"), signatures.from_hsaco(binary, "add_one")
            accepted += 1
    assert 0 < accepted < 1500


def graph_like(generator, root, depth=0):
    module = f"{root}/ab/cab{'a' * 49}.py"
    values = [module, root, root + "2/other", f"# {module}", "\xe9\ud800", 2**70, 1.5, None]
    values += [
        b"/old/bytes",
        bytes(generator.choice([9, 70_000])),
        "x" * generator.choice([9, 70_000]),
    ]
    if depth < 3:
        inner = [graph_like(generator, root, depth + 1) for _ in range(3)]
        values += [inner, (inner, inner), {module: inner}] * 4
    return generator.choice(values)


def moved(value, old, new):
    if isinstance(value, dict):
        return {moved(key, old, new): moved(item, old, new) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(moved(item, old, new) for item in value)
    inside = isinstance(value, str) and (value + "/").startswith(old + "/")
    return new + value[len(old) :] if inside else value


def opcodes(data):
    """The standard library's reading, with frames and the width of a string's length left out."""
    pairs = [(op.name, argument) for op, argument, _ in pickletools.genops(data)]
    return [(name.removeprefix("SHORT_"), argument) for name, argument in pairs if name != "FRAME"]


@pytest.mark.parametrize("seed", range(40))
def test_a_rewritten_pickle_differs_in_those_strings_alone(seed):
    generator = random.Random(seed)
    old, new = generator.sample(["/old", "/n", "/caf\xe9 2", "/" + "long" * 70], 2)
    value = [graph_like(generator, old), f"{old}/ab/cab{'a' * 49}.py"]
    data = pickle.dumps(value, protocol=generator.choice([2, 3, 4, 5]))
    rewritten = graphs.relocate(data, {old}, new)
    if data[1] > 2:
        assert pickle.loads(rewritten) == moved(value, old, new)
    assert opcodes(rewritten) == moved(opcodes(data), old, new)
    assert graphs.describe(rewritten).roots == {new}
    assert list(pickles.walk(io.BytesIO(rewritten), len(rewritten), skip_frames=True))


def test_the_pickle_reader():
    real = pickle.dumps(
        [graph_like(random.Random(3), "/old"), bytes(70_000), "." * 99, {1}], protocol=4
    )
    for size in [
        *range(40),
        *range(40, len(real), len(real) // 200),
        *range(len(real) - 120, len(real)),
    ]:
        with pytest.raises(pickles.PickleError):
            list(pickles.walk(io.BytesIO(real[:size]), size, skip_frames=True))
    for data in mutations(
        pickle.dumps([f"/old/ab/cab{'a' * 49}.py", {"k": (1.5, b"x")}] * 3), 3000
    ):
        with contextlib.suppress(pickles.PickleError):
            graphs.describe(data)
            graphs.relocate(data, {"/old"}, "/new")


def test_the_tunableop_reader_cleans_in_one_pass():
    for data in mutations((FIXTURES / "tunableop_results0.csv").read_bytes(), 1000):
        results = tunableop.parse(data)
        again = tunableop.parse(results.clean)
        assert (again.clean, again.malformed, again.duplicates, again.encoding_faults) == (
            results.clean,
            [],
            [],
            [],
        )


@pytest.mark.parametrize("seed", range(60))
def test_fix_twice_is_fix_once_and_undo_is_nothing(tmp_path, seed):
    generator, root = random.Random(seed), tmp_path / "cache"
    for name in generator.sample(sorted(path.name for path in CACHES.glob("triton-*")), 4):
        place_fixture(name, root)
    with tarfile.open(CACHES / "stored-v1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    shutil.copytree(
        tmp_path / "stored-v1" / generator.choice(["before", "cache"]), root, dirs_exist_ok=True
    )
    for path in generator.sample(sorted(root.glob("*/*")), generator.randrange(12)):
        generator.choice([
            os.unlink,
            cut,
            lambda p: p.write_text("{}"),
            lambda p: p.rename(p.with_name(p.name[:99] + ".tmp.pid_1_0f")),
            lambda p: shutil.copy(p, p.with_name(p.stem.upper() + p.suffix)) if not p.stem.isupper() else None,
        ])(path)  # fmt: skip
    if generator.random() < 0.7:
        age(root, 2)
    if generator.random() < 0.5:
        root = root.rename(tmp_path / "moved")
    options = {
        "target": generator.choice([None, "ecryptfs", "macos"]),
        "deep": generator.random() < 0.5,
    }
    before = contents(root)
    first = fix(root, **options)
    once = snapshot(root)
    assert not any(finding.fixable for finding in first.findings)
    assert fix(root, **options).actions == [] and snapshot(root) == once
    undo(root)
    assert contents(root) == before
