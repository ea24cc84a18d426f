"""Whether the lock in a build folder is a live build's, or what a killed one left."""

from cachedoctor.host import activity
from cachedoctor.host.folders import Listing
from cachedoctor.host.versions import release
from cachedoctor.kinds.extensions.builds import LOCK, is_baton
from cachedoctor.model.finding import Finding, Remove, finding
from cachedoctor.model.options import ScanOptions

# One CUDA source can take hours, and the folder shows nothing of that.
_LONGEST_BUILD = 86400
_FIRST_WITH_FLOCK = (2, 14)


def may_be_building(listing: Listing, now: float) -> bool:
    """The job keeps the lock open, and its ninja goes on if only the job is killed."""
    if LOCK not in listing.files:
        return False
    lock = listing.child(LOCK)
    is_open = activity.is_open(lock)
    if is_open or activity.is_locked(lock) or activity.is_running_in("ninja", listing.path):
        return True
    newest = max(status.st_mtime for status in listing.files.values())
    return is_open is None and now - newest < _LONGEST_BUILD


def check(listing: Listing, options: ScanOptions) -> Finding | None:
    path = listing.child(LOCK)
    if not is_baton(listing.files[LOCK]):
        # A later torch leaves its lock behind and does not mind that. An earlier one would wait.
        version = release(options.interpreter.python.torch_version)
        if not version:
            message = "It stops only torch before 2.14. Name the job's interpreter with --python."
            return finding("lock-stale", path, message, severity="info")
        if version >= _FIRST_WITH_FLOCK:
            return None
    if may_be_building(listing, options.now):
        if activity.is_open(path) is not None or activity.is_locked(path):
            return None
        message = (
            "Its build may be alive where this host cannot see it, so it stays for a day. If no "
            "job is building, remove it by hand."
        )
        return finding("lock-stale", path, message, severity="warning")
    return finding("lock-stale", path, "No build holds it.", fix=Remove(LOCK))
