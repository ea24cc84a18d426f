"""Where the environment puts caches, and where cachedoctor keeps its own state."""

import glob
import os
import re
from typing import NamedTuple


class Implied(NamedTuple):
    path: str
    found_by: str


def default_inductor_root() -> str:
    import getpass
    import tempfile

    try:
        user = getpass.getuser()
    except (KeyError, ImportError, OSError):
        user = f"uid_{os.getuid()}" if hasattr(os, "getuid") else "unknown_user"
    name = "torchinductor_" + re.sub(r'[\\/:*?"<>|]', "_", user)
    return os.path.join(tempfile.gettempdir(), name)


def _variable(name: str, *below: str) -> Implied | None:
    value = os.environ.get(name, "").strip()
    return Implied(os.path.abspath(os.path.join(value, *below)), name) if value else None


def inductor_root() -> Implied:
    default = Implied(default_inductor_root(), "Inductor's default")
    return _variable("TORCHINDUCTOR_CACHE_DIR") or default


def triton_root() -> Implied:
    default = Implied(os.path.expanduser(os.path.join("~", ".triton", "cache")), "Triton's default")
    return _variable("TRITON_CACHE_DIR") or _variable("TRITON_HOME", ".triton", "cache") or default


def implied_roots() -> list[Implied]:
    """Every place where a job started in this environment would keep a cache."""
    found = [inductor_root(), triton_root()]
    # Precompiled headers go to the default root whatever the variable says.
    headers = os.path.join(default_inductor_root(), "precompiled_headers")
    if found[0].path != os.path.dirname(headers):
        found.append(Implied(headers, "Inductor's precompiled headers"))
    vllm = os.path.expanduser(os.path.join("~", ".cache", "vllm", "torch_compile_cache"))
    found.append(
        _variable("VLLM_CACHE_ROOT", "torch_compile_cache") or Implied(vllm, "vLLM's default")
    )
    return found + _tunableop_files()


def _tunableop_files() -> list[Implied]:
    default = Implied(os.path.abspath("tunableop_results.csv"), "TunableOp's default")
    path, found_by = _variable("PYTORCH_TUNABLEOP_FILENAME") or default
    stem, suffix = os.path.splitext(glob.escape(path))
    pattern = (stem.replace("%d", "[0-9]*") if "%d" in stem else stem + "[0-9]*") + suffix
    return [Implied(match, found_by) for match in sorted(glob.glob(pattern))]


def state_folder() -> str:
    chosen = (
        _variable("CACHEDOCTOR_STATE_DIR")
        or _variable("XDG_STATE_HOME", "cachedoctor")
        or (_variable("LOCALAPPDATA", "cachedoctor") if os.name == "nt" else None)
    )
    return chosen.path if chosen else os.path.expanduser("~/.local/state/cachedoctor")
