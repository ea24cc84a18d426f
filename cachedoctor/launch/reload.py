"""Asking the job's own Triton to find and read each entry of its version."""

import os
from dataclasses import replace

from cachedoctor.host import hook_settings
from cachedoctor.host.interpreter import SCRIPTS, Interpreter
from cachedoctor.host.parallel import Pool
from cachedoctor.kinds.triton.versions import same_triton
from cachedoctor.launch.prepare import Candidate
from cachedoctor.launch.process import STARTUP, Lost, Process
from cachedoctor.model.finding import Finding, finding


def reload_all(candidates: list[Candidate], job: Interpreter, pool: Pool) -> list[Finding]:
    """Updates the candidates' verdicts."""
    reloadable = [candidate for candidate in candidates if candidate.reload]
    version = job.python.triton_version if reloadable else None
    chosen = [c for c in reloadable if version and same_triton(c.version, version)]
    # Before 3.4 a process keeps the first cache manager that it is given.
    for hook in (False, True):
        group = [c for c in chosen if c.reload and c.reload["hook"] == hook]
        if group and (error := _reload_group(group, job.path, hook, pool)):
            message = f"No entry was reloaded: its Triton does not import ({error})."
            return [finding("triton-missing", job.path, message, severity="warning")]
    return []


def _reload_group(group: list[Candidate], python: str, hook: bool, pool: Pool) -> str | None:
    env = {name: value for name, value in os.environ.items() if name != hook_settings.VARIABLE}
    if hook:
        env[hook_settings.VARIABLE] = hook_settings.MANAGER
        env["PYTHONPATH"] = hook_settings.with_python_path(
            hook_settings.FOLDER, env.get("PYTHONPATH", "")
        )
    process = Process([python, os.path.join(SCRIPTS, "reload.py")], env)
    try:
        if error := process.receive(STARTUP).get("error"):
            return str(error)
        for done, candidate in enumerate(group, 1):
            process.send(candidate.reload or {})
            reply = process.receive(STARTUP)
            if reply.get("error"):
                detail = f"Triton {candidate.version} cannot reload it: {reply['error']}"
                candidate.verdict = replace(candidate.verdict, status="failed", detail=detail)
                candidate.job = None
            candidate.verdict = replace(candidate.verdict, reloaded=reply["tried"])
            pool.report("Reloading", done, len(group))
    except Lost as lost:
        return f"it {lost}"
    finally:
        process.close()
    return None
