"""TunableOp files. tests/gpu has real torch judge the same forms."""

import importlib.metadata

import pytest

from cachedoctor import CacheDoctorError, fix, scan, undo
from cachedoctor.kinds import tunableop
from cachedoctor.system import processes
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
@pytest.mark.slow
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


TABLE = (
    b"op,shape,solution,ms,baseline_ms,notes\n"
    b"GemmTunableOp_Half_TN,tn_64_64_32,Gemm_Hipblaslt_1234,0.016,0.031,ship this\n"
    b"GemmTunableOp_Half_TN,tn_64_64_32,Gemm_Rocblas_21,0.019,0.031,second try\n"
    b"TOTAL,,,0.035,0.062,\n"
)


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("tunableop_results_comparison.csv", TABLE),
        ("tunableop_results_comparison.csv", REAL + TABLE),
        ("tunableop_results_run2.csv", TABLE + REAL),
        ("tunableop_results0.csv", TABLE),
        ("tunableop_results1.csv", b"Validator,Stake,Country\nalice,10,FR\n"),
        ("tunableop_results0.csv", TABLE.partition(b"\n")[2]),
    ],
)
def test_a_table_that_is_not_torchs(tmp_path, name, data):
    (tmp_path / name).write_bytes(data)
    assert fix(tmp_path, missing_ok=True, **ROWS_ONLY).actions == []
    assert (tmp_path / name).read_bytes() == data


@pytest.mark.parametrize("has_leases", [True, False])
def test_a_file_that_a_job_holds_open(csv, monkeypatch, has_leases):
    def unsupported(*_):
        raise OSError("no leases here")

    if not has_leases:
        monkeypatch.setattr(processes, "_refuses_lease", unsupported)
    later = b"GemmTunableOp_Half_TN,tn_4096_4096_4096,Gemm_Hipblaslt_7,0.5\n"
    csv.write_bytes(REAL + REAL.splitlines(True)[1])
    with csv.open("ab") as job:
        assert [action.status for action in fix(csv, **ROWS_ONLY).actions] == ["skipped"]
        job.write(later)
    with csv.open("rb"):
        assert fix(csv, **ROWS_ONLY).findings == []
    with csv.open("ab"):
        assert [action.status for action in undo(csv).actions] == ["skipped"]
    assert csv.read_bytes() == REAL + later


def test_rows_keep_their_bytes(csv):
    row = b"GemmTunableOp_Half_NN,nn_1_2_\xe9,Default,0.1,BLAS_PARAMS: { function: matmul, M: 1 }\n"
    csv.write_bytes(REAL + row + row)
    fix(csv, **ROWS_ONLY)
    assert csv.read_bytes() == REAL + row


def test_a_file_with_no_result_is_pointed_out(tmp_path):
    (path := tmp_path / "tunableop_results0.csv").touch()
    (found,) = scan(path).findings
    assert (found.rule, found.severity, found.fixable) == ("tunableop-corrupt", "warning", False)
