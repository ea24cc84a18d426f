"""Asking the job's interpreter about itself, without importing torch or Triton here."""

import contextlib
import importlib.util
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

from cachedoctor.errors import CacheDoctorError, required
from cachedoctor.system import paths
from cachedoctor.system.child import run_script

SCRIPTS = os.path.join(os.path.dirname(os.path.abspath(__file__)), "in_job")


class Gpu(NamedTuple):
    name: str
    arch: str


class Python(NamedTuple):
    version: str
    machine: str
    extension_suffix: str
    glibc: str | None
    has_headers: bool
    has_user_name: bool
    has_redis: bool
    c_compiler: str | None
    torch_folder: str | None
    torch_version: str | None
    triton_version: str | None
    triton_wanted: str | None
    """torch's own requirement, such as `triton==3.6.0`."""
    folders: Mapping[str, str] = {}
    """Where its headers and its library lie, and its prefix."""
    distributions: Mapping[str, Sequence[str]] = {}
    """The version of each installed package, and the folder that it is installed in."""


class Torch(NamedTuple):
    version: str
    key_hash: str | None
    """What graphs pickled by this build hold beside `torch_version`."""
    gpus: list[Gpu]
    vector_bits: int | None
    validators: dict[str, str]
    tf32: bool
    compiler_error: str | None
    switches: dict[str, bool]
    """The settings of its configuration that turn a cache on or off."""
    threads: int = 0


class LinkNeeds(NamedTuple):
    """What a library asks of the dynamic loader."""

    libraries: list[str]
    """Names without a folder."""
    symbols: list[str]


# The libraries that are loaded, and one of them or a symbol.
_Question = tuple[tuple[str, ...], str]


def _named_python(python: str | os.PathLike[str]) -> str:
    found = shutil.which(required("--python", python))
    if found is None:
        raise CacheDoctorError(
            f"--python {os.fspath(python)} is not a program. Name the job's interpreter, "
            "such as .venv/bin/python."
        )
    return paths.abspath(found)


def _implied_python() -> str:
    """Return the active environment's Python, else ours or one on PATH, whichever can compile."""
    names = ("Scripts/python.exe", "python.exe") if os.name == "nt" else ("bin/python",)
    for home in filter(None, map(os.environ.get, ("VIRTUAL_ENV", "CONDA_PREFIX"))):
        for name in names:
            if os.path.exists(path := os.path.join(home, name)):
                return path
    on_path = list(filter(None, map(shutil.which, ("python", "python3"))))
    for package in ("torch", "triton"):
        if importlib.util.find_spec(package):
            return sys.executable
        if found := next((python for python in on_path if _has_package(python, package)), None):
            return paths.abspath(found)
    # Under pipx or `uv tool` our own environment is not the job's.
    isolated = ("pipx_metadata.json", "uv-receipt.toml")
    is_isolated = any(os.path.exists(os.path.join(sys.prefix, name)) for name in isolated)
    return on_path[-1] if is_isolated and on_path else sys.executable


def _has_package(python: str, package: str) -> bool:
    with contextlib.suppress(CacheDoctorError):
        facts = Interpreter(python).python
        return bool(facts.torch_version if package == "torch" else facts.triton_version)
    return False


class Interpreter:
    """The job's Python. Each answer costs a process, so it is fetched on first use."""

    def __init__(self, python: str | os.PathLike[str] | None = None) -> None:
        self._named = None if python is None else _named_python(python)
        self.torch_error: str | None = None
        self._trial: Iterator[Any] | None = None
        self._is_found: dict[_Question, bool] = {}

    @property
    def is_named(self) -> bool:
        """Tell whether the user or the job's command named it, so that it is no guess."""
        return self._named is not None

    @cached_property
    def path(self) -> str:
        return self._named or _implied_python()

    def ask(self, script: str, *arguments: str, stdin: str = "") -> Any:
        """Run a script and return its JSON answer. A crash reads as {'error': its last words}."""
        with self._started(script, *arguments, stdin=stdin) as answers:
            return next(answers)

    def _started(
        self, script: str, *arguments: str, stdin: str = ""
    ) -> contextlib.AbstractContextManager[Iterator[Any]]:
        return run_script([self.path, os.path.join(SCRIPTS, script), *arguments], stdin)

    @contextlib.contextmanager
    def compiling(self) -> Iterator[None]:
        """Compile a tiny kernel meanwhile, in the process that has to import torch anyway."""
        if self.python.torch_folder is None:
            yield
            return
        with self._started("try_compile.py", "inductor") as self._trial:
            yield

    @property
    def compile_error(self) -> str | None:
        """Wait for the kernel of `compiling`, and return its error if it failed."""
        if self.torch is None or self._trial is None:
            return None
        error: str | None = next(self._trial).get("error")
        return error

    @cached_property
    def python(self) -> Python:
        answer = self.ask("describe.py", "python")
        if "error" in answer:
            raise CacheDoctorError(
                f"{self.path} does not work as a Python interpreter: {answer['error']}. "
                "Name the job's with --python."
            )
        return Python(**answer)

    @cached_property
    def torch(self) -> Torch | None:
        if self.python.torch_folder is None:
            return None
        answer = next(self._trial) if self._trial else self.ask("describe.py", "torch")
        if "error" in answer:
            self.torch_error = answer["error"]
            return None
        return Torch(**{**answer, "gpus": [Gpu(*gpu) for gpu in answer["gpus"]]})

    @property
    def precompiles_headers(self) -> bool:
        """Tell whether torch precompiles C++ headers.

        From 2.8 it does so by default, in TMPDIR, whenever it loads a C++ kernel.
        """
        return bool(self.torch and self.torch.switches.get("cpp_cache_precompile_headers"))

    @cached_property
    def gpus(self) -> list[Gpu]:
        """Return the GPUs as torch sees them, or with Triton alone as NVIDIA's driver does."""
        return self.torch.gpus if self.torch else self.nvidia_gpus

    @cached_property
    def nvidia_gpus(self) -> list[Gpu]:
        answer = self.ask("describe.py", "gpus")
        return [Gpu(*gpu) for gpu in answer] if isinstance(answer, list) else []

    @cached_property
    def cpp_compiler(self) -> str:
        """Return the first line in which the C++ compiler of a job here gives its version."""
        command = [os.environ.get("CXX") or "g++", "--version"]
        with contextlib.suppress(OSError, subprocess.TimeoutExpired):
            output = subprocess.run(command, input=b"", capture_output=True, timeout=30).stdout
            return os.fsdecode(output).partition("\n")[0].strip()
        return ""

    @cached_property
    def cpp_commands(self) -> list[str]:
        """Return the commands with which Inductor builds a C++ kernel, under default settings."""
        answer = self.ask("cpp_commands.py") if self.python.torch_folder else None
        return answer if isinstance(answer, list) else []

    @cached_property
    def changed_settings(self) -> dict[str, tuple[str, str]]:
        """Return the default and value of each Inductor setting that this environment changes."""
        names = (name for name in os.environ if name.startswith("TORCHINDUCTOR_"))
        if not (self.torch and set(names) - {"TORCHINDUCTOR_CACHE_DIR"}):
            return {}
        plain, own = self.ask("lookups.py", "defaults"), self.ask("lookups.py", "settings")
        return {
            name: (plain[name], own[name])
            for name in own
            if plain.get(name, own[name]) != own[name]
        }

    def cannot_link(self, needs: list[LinkNeeds]) -> list[LinkNeeds]:
        """Return, for each library, the needs that a job here would not find."""
        new = [
            library for library in needs if not self._is_found.keys() >= set(_questions(library))
        ]
        answer = self.ask("link.py", stdin=json.dumps(new)) if new else []
        # Without an answer nothing is held against a library.
        missing = answer if isinstance(answer, list) else [[[], []]] * len(new)
        for library, (libraries, symbols) in zip(new, missing, strict=True):
            self._is_found |= {
                key: key[1] not in libraries + symbols for key in _questions(library)
            }
        return [self._unmet_needs(library) for library in needs]

    def _unmet_needs(self, needs: LinkNeeds) -> LinkNeeds:
        missing = {key[1] for key in _questions(needs) if not self._is_found[key]}
        return LinkNeeds(*([name for name in names if name in missing] for names in needs))


def _questions(needs: LinkNeeds) -> list[_Question]:
    scope = tuple(needs.libraries)
    return [(scope, name) for name in needs.libraries + needs.symbols]


@lru_cache(maxsize=256)
def release(version: str | None) -> tuple[int, ...]:
    """Return a version's leading numbers, without `.post26` or `+git...`, or () if it has none."""
    from packaging.version import Version

    try:
        return Version(version or "").release[:3]
    except ValueError:
        return ()
