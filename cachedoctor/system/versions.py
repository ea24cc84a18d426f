"""Version numbers."""

from functools import lru_cache


@lru_cache(maxsize=256)
def release(version: str | None) -> tuple[int, ...]:
    """The leading numbers of a version, without `.post26` or `+git...`. Empty if it has none."""
    from packaging.version import Version

    try:
        return Version(version or "").release[:3]
    except ValueError:
        return ()
