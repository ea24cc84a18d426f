"""TunableOp files. tests/gpu has real torch judge the same forms."""

import importlib.metadata

import pytest

from cachedoctor import CacheDoctorError, fix, scan, undo
from cachedoctor.kinds.tunableop import results as tunableop
from tests.support.common import FIXTURES, rules

REAL = (FIXTURES / "tunableop_results0.csv").read_bytes()
ROWS_ONLY = {"select": ["tunableop-corrupt"]}


@pytest.fixture
def csv(tmp_path):
    return tmp_path / "tunableop_results0.csv"


@pytest.mark.parametrize(
    ("data", "refused"),
    [
        (REAL, False),
        (b"\n" + REAL.replace(b"\n", b"\n\n"), False),
        (REAL.rstrip(), False),
        (REAL.replace(b"\n", b"\r\n"), True),
        (b"\xef\xbb\xbf" + REAL, True),
        (REAL.decode().encode("utf-16"), True),
        (REAL.replace(b",", b";"), True),
        (REAL.replace(b"2.11.0\n", b"2.11.0,\n"), True),
    ],
    ids=["plain", "blank", "unended", "crlf", "bom", "utf-16", "semicolons", "padded"],
)
def test_the_same_rows_however_it_was_saved(csv, data, refused):
    results = tunableop.parse(data)
    assert [row[1:] for row in results.rows] == [row[1:] for row in tunableop.parse(REAL).rows]
    assert (len(results.rows), results.validators) == (7, {"PT_VERSION": "2.11.0"})
    csv.write_bytes(data)
    assert scan(csv, **ROWS_ONLY).exit_code() == refused
    assert fix(csv.parent, **ROWS_ONLY).findings == []
    assert csv.read_bytes() == (REAL if refused else data)


def test_malformed_and_repeated_rows_are_dropped(csv):
    damaged = (
        REAL
        + REAL.splitlines(True)[1].replace(b"Default", b"Gemm_Other_1")
        + b"GemmTunableOp_Half_NN,nn_1,Def"
    )
    csv.write_bytes(damaged)
    assert [(f.severity, f.line) for f in scan(csv, **ROWS_ONLY).findings] == [
        ("error", 10),
        ("warning", 9),
    ]
    fix(csv, **ROWS_ONLY)
    assert csv.read_bytes() == REAL
    undo(csv)
    assert csv.read_bytes() == damaged


@pytest.mark.compiler
def test_validators_and_tf32_against_the_installed_torch(csv):
    csv.write_bytes(REAL)
    assert "PT_VERSION is 2.11.0" in scan(csv).findings[0].message
    installed = importlib.metadata.version("torch").partition("+")[0].encode()
    csv.write_bytes(REAL.replace(b"2.11.0", installed))
    assert scan(csv).findings == []
    csv.write_bytes(csv.read_bytes().replace(b"_float_", b"_Half_"))
    assert rules(scan(csv), "warning") >= {"tunableop-mismatch"}


def test_no_validators_no_torch_and_untuned_files(tmp_path, csv, bare_python):
    csv.write_bytes(REAL)
    assert rules(scan(csv, python=bare_python), "error", "info") == {"tunableop-mismatch"}
    csv.write_bytes(REAL.partition(b"\n")[2])
    assert rules(scan(csv), "error") == {"tunableop-mismatch"}
    untuned = tmp_path / "tunableop_untuned0.csv"
    untuned.write_text("GemmTunableOp_float_NN,nn_1_2_3\n")
    report = fix(untuned)
    assert (report.exit_code("warning"), report.actions) == (0, [])


def test_a_row_with_a_bad_time_is_kept_as_torch_keeps_it(csv):
    csv.write_bytes(REAL.replace(b"0.0153635", b"n/a"))
    assert rules(scan(csv, **ROWS_ONLY), "warning") == {"tunableop-corrupt"}
    fix(csv, **ROWS_ONLY)
    assert csv.read_bytes() == REAL.replace(b",0.0153635", b"")


def test_complex_rows_and_other_peoples_tables_are_kept(tmp_path, csv):
    csv.write_bytes(REAL + b"GemmTunableOp_c10::complex<float>_NN,nn_1_2_3,Default,0.1\n")
    (tmp_path / "tunableop_results_summary.csv").write_text("model,speedup\nresnet,1.1\n")
    assert fix(tmp_path, **ROWS_ONLY).actions == []
    (tmp_path / "train.log").write_bytes(b"starting\n" + REAL)
    with pytest.raises(CacheDoctorError, match="holds no"):
        fix(tmp_path / "train.log")
