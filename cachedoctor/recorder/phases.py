"""The phases of a start, and the functions of each compiler that are timed as one."""

PHASES = ("import", "trace", "load", "compile", "tune", "probe")
IMPORT, TRACE, LOAD, COMPILE, TUNE, PROBE = PHASES

# A tag tells a part of a phase from the rest.
MAY_WAIT = "may wait"
"""Loading that is a wait if another process compiles meanwhile."""
HEADER, CUTE = "header", "CuTe"
UNSAVED = "unsaved"
"""Benchmarks whose timings nothing keeps."""
VECTOR_TEST, REMEMBERED = "vector test", "remembered"

COMPILERS = (
    "torch",
    "triton",
    "cutlass",
    "deep_gemm",
    "flashinfer",
    "helion",
    "quack",
    "tilelang",
    "tvm_ffi",
)
"""The packages whose import counts."""

_AOT = "torch._functorch._aot_autograd."
_AOT_ENTRIES = ("AOTAutogradCacheEntry", "GenericAOTAutogradCacheEntry", "GenericAOTAutogradResult")
_LOAD_AOT_ENTRY = [(f"{entry}.wrap_post_compile", LOAD) for entry in _AOT_ENTRIES]
_BENCHMARKERS = ("Benchmarker", "TritonBenchmarker", "InductorBenchmarker")

TIMED: "dict[str, list[tuple[str, ...]]]" = {
    "torch._dynamo.convert_frame": [("_compile", TRACE)],
    _AOT + "autograd_cache": [
        ("autograd_cache_key", LOAD),
        ("AOTAutogradCache._lookup", LOAD),
        ("AOTAutogradCache.save", COMPILE),
        *_LOAD_AOT_ENTRY,
    ],
    _AOT + "aot_autograd_result": [*_LOAD_AOT_ENTRY],
    "torch._inductor.compile_fx": [
        # A backward is compiled long after Dynamo has ended.
        ("compile_fx_inner", TRACE),
        ("fx_codegen_and_compile", COMPILE),
    ],
    "torch._inductor.codecache": [
        ("compiled_fx_graph_hash", LOAD),
        ("FxGraphCache._lookup_graph", LOAD),
        ("FxGraphCache._save_graph", COMPILE),
        ("_precompile_header", COMPILE, HEADER),
        ("_worker_compile_cpp", LOAD, MAY_WAIT),
        ("VecISA.__bool__", PROBE),
    ],
    "torch._inductor.async_compile": [("AsyncCompile.wait", LOAD, MAY_WAIT)],
    "torch._inductor.cpp_builder": [("CppBuilder.build", COMPILE)],
    "torch._inductor.cpu_vec_isa": [("VecISA.check_build", PROBE, VECTOR_TEST)],
    "torch._inductor.runtime.benchmarking": [
        ("Benchmarker.benchmark_cpu", TUNE),
        *((f"{benchmarker}.benchmark_gpu", TUNE) for benchmarker in _BENCHMARKERS),
    ],
    "torch._inductor.runtime.triton_heuristics": [
        ("CachingAutotuner.precompile", LOAD),
        ("CachingAutotuner.autotune_to_one_config", TUNE),
        ("CachingAutotuner.coordinate_descent_tuning", TUNE),
    ],
    "torch._inductor.select_algorithm": [("AlgorithmSelectorCache.benchmark_choices", TUNE)],
    "torch._inductor.standalone_compile": [("CompiledArtifact.load", LOAD)],
    "torch.compiler": [("load_cache_artifacts", LOAD), ("load_compiled_function", LOAD)],
    "torch.utils.cpp_extension": [("_run_ninja_build", COMPILE)],
    # It turns out to be a compile if it misses.
    "triton.compiler.compiler": [("compile", LOAD, MAY_WAIT)],
    "triton.runtime.autotuner": [("Autotuner._bench", TUNE)],
    "triton.runtime.build": [("compile_module_from_src", LOAD, MAY_WAIT), ("_build", COMPILE)],
    "cutlass.base_dsl.compiler": [("Compiler.compile", COMPILE, CUTE)],
    "flashinfer.autotuner": [("AutoTuner._profile_single_kernel", TUNE)],
    "helion.autotuner.base_search": [("BaseSearch.autotune", TUNE)],
    "tilelang.engine.lower": [("lower", COMPILE)],
}
"""By module: the name of each function, its phase, and perhaps a tag."""
