"""A new kind of cache takes one file and one line."""

import shutil
from pathlib import Path

from cachedoctor import prune
from cachedoctor.kinds.triton.kind import Triton
from tests.support.common import PROJECT, cli_json, contents, rules


def test_all_six_commands_handle_it(tmp_path, root):
    package = shutil.copytree(PROJECT / "cachedoctor", tmp_path / "site/cachedoctor")
    shutil.copy(Path(__file__).with_name("toy.py"), package / "kinds")
    registry = package / "kinds/registry.py"
    registry.write_text(
        registry.read_text().replace("_MODULES = [\n", '_MODULES = [\n    "toy",\n')
    )
    for name, text in {
        "TOYBOX": "",
        "whole.toy": "whole.",
        "cut.toy": "cu",
        "notes": "mine",
    }.items():
        (root / name).write_text(text)

    def doctor(*arguments):
        return cli_json(*arguments, cwd=package.parent)

    found = doctor("scan", root)
    assert (found["roots"][0]["kind"], found["roots"][0]["files"]) == ("toy", 3)
    assert (rules(found), found["foreign"]["files"]) == ({"binary-corrupt"}, 1)
    assert [kernel["name"] for kernel in doctor("list", root)["kernels"]] == ["whole", "cut"]
    assert doctor("verify", root)["summary"] == {"failed": 1, "checked": 1}
    assert doctor("migrate", root, tmp_path / "copy")["exit"] == 0
    assert contents(tmp_path / "copy").keys() == {"TOYBOX", "whole.toy", "notes"}
    assert doctor("fix", root)["exit"] == 0 and not (root / "cut.toy").exists()
    assert doctor("undo")["exit"] == 0 and (root / "cut.toy").exists()
    assert doctor("prune", root, "--max-files", 0)["exit"] == 0
    assert contents(root).keys() == {"TOYBOX", "notes"}, "the marker was not offered for removal"


def test_no_plan_of_a_kind_can_change_a_foreign_file(root, entry, monkeypatch):
    plan = Triton.plan_pruning

    def greedy(*arguments, **options):
        (repair,) = plan(*arguments, **options)
        repair.removals.append("notes")
        return [repair]

    monkeypatch.setattr(Triton, "plan_pruning", greedy)
    (entry / "notes").write_text("mine")
    (action,) = prune(root, max_files=0).actions
    assert (action.status, len(contents(root))) == ("skipped", 9) and "notes" in action.message
