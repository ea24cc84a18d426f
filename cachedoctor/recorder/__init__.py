"""The recorder, which notes a job's cache lookups from inside each of its Python processes.

It runs on the job's Python, 3.8 or later, and imports only the standard library and itself.
"""

RECORD_VARIABLE = "CACHEDOCTOR_RECORD"
"""Turns on records in each cache. It names the folder for those of read-only caches."""
WATCH_VARIABLE = "CACHEDOCTOR_WATCH"
"""Names a scratch folder that takes every event of one job."""
ACTIVITY_VARIABLE = "CACHEDOCTOR_ACTIVITY"
"""Names the file in which `run` learns what its job uses and builds."""
SHORTCUTS_VARIABLE = "CACHEDOCTOR_ANSWERS"
"""Turns on `run`'s shortcuts. It names the folder for what a read-only cache cannot take."""
ONCE_VARIABLE = "CACHEDOCTOR_ONCE"
"""Says that this job is recorded by way of exception, as under `why`."""
STARTED = "started"
"""The file by which a process shows in that folder that it is being watched."""
WHOLE = "whole"
"""The file that a process removes from that folder if it cannot write an event."""
TRIAL_VARIABLE = "CACHEDOCTOR_TRIAL"
"""Names the folder that holds `bisect`'s copy of every cache."""
ESCAPED = "escaped"
"""The file in the scratch folder in which a process names a cache outside that copy."""
INDUCTOR_DEFAULT = "CACHEDOCTOR_DEFAULT_INDUCTOR"
TRITON_DEFAULT = "CACHEDOCTOR_DEFAULT_TRITON"
EXTENSIONS_DEFAULT = "CACHEDOCTOR_DEFAULT_EXTENSIONS"
DEFAULT_FOLDERS = {
    "torch._inductor.runtime.cache_dir_utils": ("default_cache_dir", INDUCTOR_DEFAULT),
    "triton.runtime.cache": ("default_cache_dir", TRITON_DEFAULT),
    "torch.utils.cpp_extension": ("get_default_build_root", EXTENSIONS_DEFAULT),
}
"""Folders that no setting moves. By module: the function that gives one, and our variable."""
