"""`preflight --read-only`: a cache that no job will add to needs only what a hit needs."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from cachedoctor.checks import directory, headers
from cachedoctor.commands.inventory import Inventory
from cachedoctor.host.interpreter import Interpreter
from cachedoctor.host.parallel import Pool
from cachedoctor.host.paths import plain
from cachedoctor.kinds.inductor.claims import CPP_KERNEL
from cachedoctor.model.finding import Finding


def check_caches(inventory: Inventory, interpreter: Interpreter, pool: Pool) -> Iterator[Finding]:
    for root in inventory.by_root:
        yield from root.kind.check_read_only(root, inventory.by_root, interpreter, pool)
    with_libraries = (root for root, each in inventory.held if each.path.endswith(".so"))
    for place in dict.fromkeys(plain(root.top.path) for root in with_libraries):
        for fault in directory.check_executable(place):
            yield replace(fault, cure="Mount it with exec, or copy it to a mount that has that.")


def toolchain_faults(
    found: Iterable[Finding], inventory: Inventory, interpreter: Interpreter
) -> Iterator[Finding]:
    """Inductor runs the compiler even to hit a C++ kernel, and builds its header again."""
    has_cpp = any(artifact.category == CPP_KERNEL for _, artifact in inventory.held)
    has_header = has_cpp and interpreter.precompiles_headers
    is_needed = {"compiler-missing": has_cpp, "python-headers-missing": has_header}
    for fault in found:
        yield fault if is_needed.get(fault.rule, True) else replace(fault, severity="warning")
    if has_cpp:
        yield from headers.check(interpreter, needs_cpp=True)
