"""What `prune` is asked to remove."""

from dataclasses import dataclass

from cachedoctor import words
from cachedoctor.core.arguments import duration
from cachedoctor.errors import CacheDoctorError


@dataclass(frozen=True, kw_only=True)
class Selectors:
    """Each one removes what it names, whatever the others say."""

    older_than: float | None
    unused_for: float | None
    max_size: int | None
    max_files: int | None
    kernel: list[str]
    stale: bool
    slim: bool

    def __post_init__(self) -> None:
        if not (self.removes_entries or self.slim):
            raise CacheDoctorError(
                "Say what to remove: --unused-for, --older-than, --max-size, --max-files, "
                "--kernel, --stale or --slim."
            )
        if self.max_files is not None and self.max_files < 0:
            raise CacheDoctorError("--max-files takes a number from 0.")

    @property
    def by_age(self) -> bool:
        return self.by_size or (self.older_than, self.unused_for) != (None, None)

    @property
    def by_size(self) -> bool:
        return (self.max_size, self.max_files) != (None, None)

    @property
    def removes_entries(self) -> bool:
        return bool(self.kernel or self.stale or self.by_age)

    def is_over(self, size: int, count: int) -> bool:
        limits = ((size, self.max_size), (count, self.max_files))
        return any(limit is not None and value > limit for value, limit in limits)

    @property
    def limits(self) -> dict[str, float | None]:
        """As understood, in seconds, bytes and files."""
        return {
            "older_than": self.older_than,
            "unused_for": self.unused_for,
            "max_size": self.max_size,
            "max_files": self.max_files,
        }

    def describe_limits(self) -> str:
        parts = []
        if self.older_than is not None:
            parts.append(f"nothing older than {duration(self.older_than)}")
        if self.unused_for is not None:
            parts.append(f"nothing unused for {duration(self.unused_for)}")
        if self.max_size is not None:
            exact = f" ({self.max_size:,} bytes)" if self.max_size >= 1024 else ""
            parts.append(f"at most {words.size(self.max_size)}{exact}")
        if self.max_files is not None:
            parts.append(f"at most {words.count(self.max_files, 'file')}")
        return f"Limit: {'; '.join(parts)}."
