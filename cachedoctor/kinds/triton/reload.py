"""Asking the job's own Triton to find and read each entry of its version."""

import os
from dataclasses import replace
from typing import NamedTuple

from cachedoctor.host import hook_settings
from cachedoctor.host.interpreter import SCRIPTS, Interpreter
from cachedoctor.host.parallel import Pool
from cachedoctor.kinds.triton.versions import same_triton
from cachedoctor.launch.process import STARTUP, Guest, Lost, Process
from cachedoctor.launch.verdict import Candidate
from cachedoctor.model.finding import Finding, finding


class Request(NamedTuple):
    version: str
    root: str
    hash: str
    file: str
    backend: str
    needs_hook: bool


def reload_all(
    candidates: list[Candidate], interpreter: Interpreter, pool: Pool, guest: Guest | None
) -> tuple[list[Candidate], list[Finding]]:
    results = list(candidates)
    requests: dict[int, Request] = {i: c.reload for i, c in enumerate(candidates) if c.reload}
    installed = interpreter.python.triton_version if requests else None
    if installed is None:
        return results, []
    chosen = [index for index, each in requests.items() if same_triton(each.version, installed)]
    # Before 3.4 a process keeps the first cache manager that it is given.
    for hook in (False, True):
        group = [index for index in chosen if requests[index].needs_hook == hook]
        if group and (
            error := _reload(results, group, _start(interpreter, guest, hook=hook), pool)
        ):
            message = f"No entry was reloaded: its Triton does not import ({error})."
            return results, [
                finding("triton-missing", interpreter.path, message, severity="warning")
            ]
    return results, []


def _start(interpreter: Interpreter, guest: Guest | None, *, hook: bool) -> Process:
    env = hook_settings.own_environment()
    env.pop(hook_settings.VARIABLE, None)
    if hook:
        env[hook_settings.VARIABLE] = hook_settings.MANAGER
        known = env.get("PYTHONPATH", "")
        env["PYTHONPATH"] = hook_settings.with_python_path(hook_settings.FOLDER, known)
    return Process([interpreter.path, os.path.join(SCRIPTS, "reload.py")], env, guest)


def _reload(results: list[Candidate], group: list[int], process: Process, pool: Pool) -> str | None:
    """Replace the candidates at those indexes. Returns why the process failed, if it did."""
    try:
        if error := process.receive(STARTUP).get("error"):
            return str(error)
        for done, index in enumerate(group, 1):
            verdict, spec, request = results[index]
            process.send(request._asdict())
            reply = process.receive(STARTUP)
            if reply.get("error"):
                detail = f"Triton {request.version} cannot reload it: {reply['error']}"
                verdict, spec = verdict.ended("failed", detail), None
            results[index] = Candidate(replace(verdict, reloaded=reply["tried"]), spec)
            pool.report("Reloading", done, len(group))
    except Lost as lost:
        return f"it {lost}"
    finally:
        process.close()
    return None
