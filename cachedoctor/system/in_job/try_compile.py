"""Compile one tiny kernel, in the scratch cache that the caller set: `inductor` or `triton`.

With `inductor`, the facts of `describe.py torch` come first, as an answer of their own.
"""

from __future__ import annotations

import json
import os
import runpy
import sys


def describe_torch() -> None:
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    os.environ.pop("TORCHDYNAMO_DISABLE", None)
    describe = runpy.run_path(os.path.join(os.path.dirname(__file__), "describe.py"))
    _answer(describe["torch_facts"]())


def with_inductor() -> None:
    import torch
    from torch._dynamo import config as dynamo
    from torch._inductor import config

    dynamo.suppress_errors = False
    # Spares one test compile for each instruction set.
    config.cpp.vec_isa_ok = True
    # Not through its variable, since the first answer must give the job's own setting.
    if hasattr(config, "cpp_cache_precompile_headers"):
        config.cpp_cache_precompile_headers = False
    x = torch.arange(64.0, device="cuda" if torch.cuda.is_available() else "cpu")
    if not torch.equal(torch.compile(lambda t: t * 2 + 1)(x), x * 2 + 1):
        raise RuntimeError("the compiled kernel computed a wrong result")


def with_triton_alone() -> None:
    import triton
    import triton.language as tl
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    globals()["tl"] = tl

    # Triton would take annotations for its own types.
    def store_one(out):  # type: ignore[no-untyped-def]
        tl.store(out, 1.0)

    by_index = tuple(map(int, triton.__version__.split(".")[:2])) < (3, 2)
    parameter = 0 if by_index else "out"
    source = ASTSource(triton.jit(store_one), {parameter: "*fp32"})
    triton.compile(source, target=GPUTarget("cuda", 80, 32))


def _summary(error: Exception) -> str:
    """Return an exception's first line, and the first later line that speaks of an error."""
    first, *rest = str(error).strip().splitlines() or [""]
    errors = [line for line in rest if "error" in line.lower()]
    return " ".join([f"{type(error).__name__}: {first}", *errors[:1]])[:600]


def _answer(answer: object) -> None:
    print("\n" + json.dumps({"answer": answer}), flush=True)


def main() -> dict[str, str]:
    os.environ.setdefault("USER", "cachedoctor")
    if sys.argv[1] == "inductor":
        describe_torch()
    try:
        if sys.argv[1] == "triton":
            with_triton_alone()
        else:
            with_inductor()
    except Exception as error:
        return {"error": _summary(error)}
    return {}


if __name__ == "__main__":
    _answer(main())
