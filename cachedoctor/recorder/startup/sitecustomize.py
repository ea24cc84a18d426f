"""Start the recorder. Python imports this at start-up, because its folder is on PYTHONPATH."""

import contextlib
import importlib
import importlib.machinery
import importlib.util
import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))
_PACKAGE = "cachedoctor_recorder"


def _load(spec: "importlib.machinery.ModuleSpec | None") -> None:
    if spec and spec.loader:
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


def start_recorder() -> None:
    """Import the recorder and start it, once.

    cachedoctor need not be installed here, so the package around this folder gets a name.
    """
    if _PACKAGE not in sys.modules:
        with contextlib.suppress(Exception):
            path = os.path.join(os.path.dirname(_HERE), "__init__.py")
            _load(importlib.util.spec_from_file_location(_PACKAGE, path))
            importlib.import_module(_PACKAGE + ".imports").start()


def _run_shadowed() -> None:
    """Run the job's own sitecustomize, if its environment has one."""
    folders = [os.path.abspath(folder) for folder in sys.path]
    rest = folders[folders.index(_HERE) :]
    others = [folder for folder in rest if folder != _HERE]
    _load(importlib.machinery.PathFinder.find_spec("sitecustomize", others))


def _turn_on_the_hook() -> None:
    manager = os.environ.get("CACHEDOCTOR_CACHE_MANAGER")
    if manager and importlib.util.find_spec(manager.partition(":")[0]):
        os.environ.setdefault("TRITON_CACHE_MANAGER", manager)


if __name__ == "sitecustomize":
    _turn_on_the_hook()
    start_recorder()
    _run_shadowed()
