"""Print facts about this interpreter as one line of JSON: `describe.py QUESTION`."""

from __future__ import annotations

import contextlib
import ctypes
import getpass
import importlib.util
import json
import os
import platform
import re
import shutil
import sys
import sysconfig
from typing import Any


def _folder(package: str) -> str | None:
    spec = importlib.util.find_spec(package)
    return os.path.dirname(spec.origin) if spec and spec.origin else None


def _version(folder: str | None, file: str) -> str | None:
    """Read a package's version from its source, since forks have other distribution names."""
    if folder is None:
        return None
    with contextlib.suppress(OSError), open(os.path.join(folder, file), encoding="utf-8") as source:
        if match := re.search(r"""^__version__ = ['"]([^'"]+)""", source.read(), re.M):
            return match[1]
    return "unknown"


def _triton_wanted(torch_folder: str | None) -> str | None:
    if torch_folder is None:
        return None
    from importlib import metadata

    with contextlib.suppress(metadata.PackageNotFoundError):
        for requirement in metadata.requires("torch") or ():
            if match := re.match(r"([\w-]*triton[\w-]*) ?\(?([=~]=[\w.+]+)", requirement):
                return match[1] + match[2]
    return None


def _has_headers() -> bool:
    folders = [sysconfig.get_path("include"), *os.environ.get("CPATH", "").split(os.pathsep)]
    if os.name == "posix":
        folders.append(sysconfig.get_path("include", "posix_prefix"))
    return any(folder and os.path.exists(os.path.join(folder, "Python.h")) for folder in folders)


def _has_user_name() -> bool:
    try:
        getpass.getuser()
    except (KeyError, ImportError, OSError):
        return False
    return True


def _glibc_version() -> str | None:
    with contextlib.suppress(AttributeError, ValueError, OSError):
        name_and_version = os.confstr("CS_GNU_LIBC_VERSION") or ""
        return name_and_version.partition(" ")[2] or None
    return None


def _distributions() -> dict[str, tuple[str, str]]:
    """Read versions from the names of folders, as `importlib.metadata` opens a file for each."""
    found: dict[str, tuple[str, str]] = {}
    for folder in filter(os.path.isabs, sys.path):
        with contextlib.suppress(OSError):
            for name in sorted(os.listdir(folder)):
                if match := re.fullmatch(r"([\w.]+)-(.+)\.dist-info", name):
                    found.setdefault(re.sub(r"[._]+", "-", match[1]).lower(), (match[2], folder))
    return found


def python() -> dict[str, Any]:
    torch_folder = _folder("torch")
    compilers = [os.environ["CC"]] if os.environ.get("CC") else ["gcc", "clang", "cl"]
    return {
        "version": platform.python_version(),
        "machine": platform.machine(),
        "extension_suffix": sysconfig.get_config_var("EXT_SUFFIX") or "",
        "glibc": _glibc_version(),
        "has_headers": _has_headers(),
        "has_user_name": _has_user_name(),
        "has_redis": importlib.util.find_spec("redis") is not None,
        "c_compiler": next(filter(None, map(shutil.which, compilers)), None),
        "torch_folder": torch_folder,
        "torch_version": _version(torch_folder, "version.py"),
        "triton_version": _version(_folder("triton"), "__init__.py"),
        "triton_wanted": _triton_wanted(torch_folder),
        "folders": {
            "include": sysconfig.get_path("include"),
            "lib": sysconfig.get_config_var("LIBDIR") or "",
            "prefix": sys.base_prefix,
        },
        "distributions": _distributions(),
    }


def _key_hash() -> str | None:
    import torch
    from torch._inductor.codecache import FxGraphCachePickler, torch_key

    with contextlib.suppress(Exception):
        pickler = FxGraphCachePickler(torch.fx.GraphModule({}, torch.fx.Graph()))
        return str(pickler.get_hash(torch_key()))
    with contextlib.suppress(Exception):
        return str(FxGraphCachePickler.get_hash(torch_key()))
    return None


def _compiler_error() -> str | None:
    try:
        from torch._inductor.cpp_builder import get_cpp_compiler

        get_cpp_compiler()
    except ImportError:
        return None
    except Exception as error:
        return str(error).strip().partition("\n")[0]
    return None


_SWITCHES = {
    "torch._inductor.config": (
        "cpp_cache_precompile_headers",
        "force_disable_caches",
        "fx_graph_cache",
        "fx_graph_remote_cache",
        "autotune_remote_cache",
        "bundled_autotune_remote_cache",
    ),
    "torch._functorch.config": ("enable_autograd_cache", "enable_remote_autograd_cache"),
    "torch._dynamo.config": ("automatic_dynamic_remote_pgo",),
}


def _switches() -> dict[str, bool]:
    found = {}
    for module, names in _SWITCHES.items():
        config = importlib.import_module(module)
        found.update({name: bool(getattr(config, name)) for name in names if hasattr(config, name)})
    return found


def _vector_bits(capability: str) -> int | None:
    if platform.machine() in ("x86_64", "AMD64"):
        return {"AVX512": 512, "AVX2": 256}.get(capability, 64)
    if capability == "SVE256":
        return 256
    # NEON's have 256 bits in early versions, and 128 in later ones.
    with contextlib.suppress(ImportError, AttributeError):
        from torch._inductor import cpu_vec_isa

        if platform.machine().lower() in ("aarch64", "arm64"):
            return int(cpu_vec_isa.VecNEON._bit_width)
    return None


def torch_facts() -> dict[str, Any]:
    os.environ.setdefault("USER", "cachedoctor")
    import torch

    gpus, validators = [], {}
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    for index in range(count):
        card = torch.cuda.get_device_properties(index)
        arch = card.gcnArchName if torch.version.hip else f"sm_{card.major}{card.minor}"
        gpus.append((card.name, arch.partition(":")[0]))
    if gpus:
        with contextlib.suppress(Exception):
            validators = dict(torch.cuda.tunable.get_validators())
    return {
        "version": str(torch.__version__),
        "key_hash": _key_hash(),
        "gpus": gpus,
        "vector_bits": _vector_bits(torch.backends.cpu.get_cpu_capability()),
        "validators": validators,
        "tf32": bool(torch.backends.cuda.matmul.allow_tf32),
        "compiler_error": _compiler_error(),
        "switches": _switches(),
        "threads": torch.get_num_threads(),
    }


def gpus() -> list[tuple[str, str]]:
    driver = ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
    count, major, minor = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
    name, found = ctypes.create_string_buffer(256), []
    if not driver.cuInit(0):
        driver.cuDeviceGetCount(ctypes.byref(count))
    for index in range(count.value):
        driver.cuDeviceGetName(name, len(name), index)
        driver.cuDeviceComputeCapability(ctypes.byref(major), ctypes.byref(minor), index)
        found.append((name.value.decode(), f"sm_{major.value}{minor.value}"))
    return found


def rocm_sdk() -> str | None:
    """Return the folder of the HIP runtime, where ROCm is installed with pip."""
    with contextlib.suppress(Exception):
        runtimes = importlib.import_module("rocm_sdk").find_libraries("amdhip64")
        return os.path.dirname(str(runtimes[0]))
    return None


if __name__ == "__main__":
    questions = {"python": python, "torch": torch_facts, "gpus": gpus, "rocm_sdk": rocm_sdk}
    answer = questions[sys.argv[1]]()
    print("\n" + json.dumps({"answer": answer}))
