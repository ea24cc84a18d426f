"""The settings that turn the hook on."""

from cachedoctor.host.hook_settings import hook_variables
from cachedoctor.host.limits import Target


def env(
    *, target: str | None = None, max_name: int | None = None, max_path: int | None = None
) -> dict[str, str]:
    """The variables to add to a job's environment."""
    return hook_variables(Target(target, max_name, max_path))
