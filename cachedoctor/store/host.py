"""This host's fingerprint. Importing torch takes seconds, so its part is remembered.

A memory is filed under a hash of all that it follows from, and so is never stale.
"""

import contextlib
import glob
import hashlib
import json
import os
from collections.abc import Iterator
from dataclasses import replace

from cachedoctor import __version__
from cachedoctor.core.arguments import StrPath, path_argument
from cachedoctor.core.requirements import Fingerprint, build_environment
from cachedoctor.errors import CacheDoctorError, as_error
from cachedoctor.kinds.registry import PACKAGES
from cachedoctor.system import cpu, disk, files, settings
from cachedoctor.system.folders import list_folder
from cachedoctor.system.interpreter import Interpreter
from cachedoctor.system.pool import Pool

_SAVE = "Save one on a node with `cachedoctor fingerprint > FILE`."
_MOST_MEMORIES = 64
_NOT_IN_THE_KEY = ("__pycache__", "include", "share", "test")
_AMD_DEVICES = "/sys/class/kfd/kfd/topology/nodes/*/gpu_id"
_CHOOSE_DEVICES = ("_VISIBLE_DEVICES", "HSA_OVERRIDE_GFX_VERSION", "GPU_DEVICE_ORDINAL")


def fingerprint(*, python: StrPath | None = None) -> Fingerprint:
    """Return this host's fingerprint, which `push` and `pull` go by."""
    return fingerprint_of(Interpreter(python))


def resolve_fingerprint(
    saved: Fingerprint | StrPath | None, interpreter: Interpreter, pool: Pool
) -> Fingerprint:
    if isinstance(saved, Fingerprint):
        return saved
    if saved is None:
        pool.report("Asking the interpreter", 0, 1)
        return fingerprint_of(interpreter)
    path = path_argument("--fingerprint", saved)
    with as_error(_SAVE):
        data = files.read(os.path.realpath(path), files.MAX_JSON)
    try:
        return Fingerprint.from_json(json.loads(data))
    except (json.JSONDecodeError, UnicodeError, RecursionError):
        raise CacheDoctorError(f"{path} is not valid JSON. {_SAVE}") from None
    except ValueError as error:
        raise CacheDoctorError(f"{path} {error}. {_SAVE}") from None


def fingerprint_of(interpreter: Interpreter) -> Fingerprint:
    if interpreter.python.torch_folder is None:
        return Fingerprint.of(interpreter, PACKAGES)
    memory = _memory_path(interpreter)
    with contextlib.suppress(OSError, ValueError, RecursionError):
        known = Fingerprint.from_json(json.loads(files.read(memory, files.MAX_JSON)))
        return replace(known, environment=build_environment(interpreter))
    host = Fingerprint.of(interpreter, PACKAGES)
    if interpreter.torch_error:
        raise CacheDoctorError(
            f"{interpreter.path} cannot import torch: {interpreter.torch_error}. Name the job's "
            "interpreter with --python, or give a saved --fingerprint."
        )
    # torch may have been upgraded meanwhile.
    if _will_last(host, interpreter) and memory == _memory_path(interpreter):
        with contextlib.suppress(OSError):
            _remember(memory, host)
    return host


def _will_last(host: Fingerprint, interpreter: Interpreter) -> bool:
    """Tell whether torch answered in full. One that misses a GPU may have a passing trouble."""
    has_gpus = bool(interpreter.nvidia_gpus or _amd_devices())
    return bool(host.torch_build and (host.gpus or not has_gpus or "+cpu" in str(host.torch)))


def _memory_path(interpreter: Interpreter) -> str:
    python, amd = interpreter.python, _amd_devices()
    # NVIDIA's driver has heeded the variables that choose devices.
    chosen = {n: value for n, value in os.environ.items() if amd and n.endswith(_CHOOSE_DEVICES)}
    causes = [
        __version__,
        python,
        interpreter.nvidia_gpus,
        amd,
        sorted(chosen.items()),
        sorted(cpu.features()),
        [os.environ.get(name) for name in ("ATEN_CPU_CAPABILITY", "LD_LIBRARY_PATH")],
        list(_stamps(str(python.torch_folder))),
    ]
    key = hashlib.sha256(json.dumps(causes).encode()).hexdigest()[:32]
    return os.path.join(settings.state_folder(), "fingerprints", key + ".json")


def _stamps(folder: str) -> Iterator[tuple[str, int, int, int, int]]:
    """Yield what changes with any file of a package. No tool can set a change time."""
    for parent, folders, names in os.walk(folder, followlinks=True):
        is_too_deep = parent.count(os.sep) > files.MAX_DEPTH
        folders[:] = sorted(n for n in folders if n not in _NOT_IN_THE_KEY and not is_too_deep)
        for name in sorted(names):
            with contextlib.suppress(OSError):
                status = os.stat(parent + os.sep + name)
                yield name, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _amd_devices() -> list[str]:
    found = []
    for path in sorted(glob.glob(_AMD_DEVICES)):
        with contextlib.suppress(OSError):
            found.append(files.read_head(path, 32).decode().strip())
    # The processor is a node too, with the id 0.
    return [device for device in found if device != "0"]


def _remember(path: str, host: Fingerprint) -> None:
    folder = os.path.dirname(path)
    disk.make_folders(folder, mode=0o755)
    with disk.publishing(path, f"{path}.{os.urandom(8).hex()}") as file:
        file.write(json.dumps(host.to_json()).encode())
    statuses = list_folder(folder).files
    for name in sorted(statuses, key=lambda name: -statuses[name].st_mtime)[_MOST_MEMORIES:]:
        disk.unlink(os.path.join(folder, name))
