"""Generated source in shapes and encodings that are valid, and what still counts as damage."""

import re
import sys

import pytest

from cachedoctor import fix, scan
from cachedoctor.kinds.inductor import cpp, sources
from tests.support.common import one, run, unpack

SOUND = {
    "Triton source in a raw string": 'const char *s = R"TRITON(\nd = {"a": x // 2}\ne = { # "\n)TRITON";\nvoid f() {}\n',
    "a block comment": "/* { */ void f() {}\n",
    "a character": "char c = '{'; char q = '\"'; void f() { char d = '\\''; }\n",
    "two ways to begin": "#if A\nvoid f() {\n#else\nvoid f(int) {\n#endif\n}\n",
    "a brace under one condition": '#ifdef __cplusplus\nextern "C" {\n#endif\nvoid f();\n#ifdef __cplusplus\n}\n#endif\n',
    "a macro": "#define BEGIN \\\n namespace a {\nvoid f() {}\n",
    "no bindings": 'extern "C" int8_t guard(int64_t *values) { return values[0] > 4; }\n',
}  # fmt: skip
# The preprocessor chooses their brackets.
UNCOUNTABLE = ("two ways to begin", "a brace under one condition")


@pytest.mark.compiler
@pytest.mark.parametrize("case", SOUND)
def test_cpp_is_judged_as_the_compiler_judges_it(case):
    sound, unclosed = SOUND[case], SOUND[case] + "void g() {\n"
    assert cpp.syntax_problem("c.main.cpp", sound.encode()) is None
    verdict = cpp.syntax_problem("c.main.cpp", unclosed.encode())
    assert verdict == (None if case in UNCOUNTABLE else "is cut short")
    compiler = ["g++", "-fsyntax-only", "-include", "stdint.h", "-xc++", "-"]
    assert [run(*compiler, input=text).returncode for text in (sound, unclosed)] == [0, 1]


def test_cpp_that_is_cut_in_a_raw_string():
    assert (
        cpp.syntax_problem("c.main.cpp", b'const char *s = R"X(\ndef kernel():') == "is cut short"
    )


@pytest.mark.parametrize(
    ("encoding", "user"), [("cp1252", "Jos\xe9 €"), ("cp936", "张伟"), ("cp1251", "Иван"), ("cp932", "山田")]
)  # fmt: skip
def test_a_module_in_a_windows_code_page_is_left_alone(tmp_path, encoding, user):
    text = f"# kernel path: C:\\Users\\{user}\\cache\ndef call(args):\n    return 7\n"
    name, data = (
        f"c{sources.content_hash(text.strip().encode())}.py",
        text.replace("\n", "\r\n").encode(encoding),
    )
    module = tmp_path / name[1:3] / name
    module.parent.mkdir()
    module.write_bytes(data)
    assert fix(tmp_path).actions == []
    assert [(f.rule, f.severity) for f in scan(tmp_path).findings] == [("unknown-format", "info")]
    assert sources.python_problem(name, data[: data.index(b"args")])


@pytest.mark.compiler
def test_the_real_torch_in_a_latin_1_locale(latin_1, tmp_path):
    code = (
        "from torch._inductor.codecache import PyCodeCache\n"
        "print(PyCodeCache.load('# kernel path: /home/jos\\xe9\\ndef call(): return 7').call())"
    )
    env = {**latin_1, "TORCHINDUCTOR_CACHE_DIR": tmp_path}
    assert run(sys.executable, "-c", code, env=env).stdout == "7\n"
    assert b"jos\xe9" in one(tmp_path, "*.py").read_bytes()
    assert scan(tmp_path, deep=True).exit_code("warning") == 0 and fix(tmp_path).actions == []


def test_cpp_that_is_cut_in_a_signature():
    assert (
        cpp.syntax_problem("c.main.cpp", b'extern "C" void kernel(const float* in_')
        == "is cut short"
    )


def test_a_module_that_lost_only_trailing_spaces_is_sound(tmp_path):
    root = unpack("inductor-cpp-wrapper", tmp_path)
    text = "@triton_heuristics.pointwise(\n    size_hints={'x': 8}, \n    filename=__file__,\n)\n"
    key = "c" + sources.content_hash(text.strip().encode())
    (root / key[1:3]).mkdir(exist_ok=True)
    (kernel := root / key[1:3] / f"{key}.py").write_text(text)
    trimmed = [path for path in root.glob("??/*.py") if " \n" in path.read_text()]
    for path in trimmed:
        path.write_text(re.sub(r" +\n", "\n", path.read_text()))
    assert len(trimmed) == 2 and not scan(root, select="source-corrupt").findings
    kernel.write_text(kernel.read_text().replace("8", "9"))
    assert len(scan(root, select="source-corrupt").findings) == 1
