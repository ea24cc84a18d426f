"""Error signatures, as data. For each line of a log, the first that matches wins."""

from typing import NamedTuple

from cachedoctor.logs.tools import TOOLS, Tool


class Signature(NamedTuple):
    rule: str
    line: str
    """A pattern for the line that states the error."""
    near: str = ""
    """A pattern that this line, or the traceback before it, must match as well."""
    in_cache: bool = False
    """The line must name a cache path, or the innermost frames must be cache code."""
    weak: bool = False
    """A weak signature counts only when nothing else in the log is recognised."""
    alternative: str = ""
    """Another cause that gives the very same error."""
    case: str = ""
    """Where the rule has several, the one that this is."""
    warning: bool = False
    """The job goes on after it, so it does not account for a crash."""
    also: str = ""
    unless: str = ""
    """Patterns that the same line must match as well, and must not."""
    is_raised: bool = False
    """The line must end a traceback, and not be logged as a warning."""
    frame: str = ""
    """A pattern for the innermost frame outside Python's own library."""
    in_generated_code: bool = False
    after: str = ""
    """A mark that the log must have shown before."""
    path_from: str = ""
    """A mark that names the path, if the error names none."""
    is_whole_story: bool = False
    """The failures of the compiler and the exceptions around it are its echoes."""
    garbles_path: bool = False
    """The error names only pieces of the path, so none is reported."""


# A mark is a line that is no fault, but tells what the job was doing.
MARKS = LOADED, EXTENSIONS, TUNING = "a cache hit", "the extensions' root", "a TunableOp file"
UNKNOWN = "an exception of no known cause"


S = Signature
# Windows translates its messages, so these patterns rest on error numbers.
_NOT_FOUND = r"FileNotFoundError|\[Errno 2\]|\[WinError [23]\]"
_JSON = r"JSONDecodeError|Expecting value: line|Unterminated string starting|Extra data: line"
_JSON_OR_TEXT = _JSON + "|UnicodeDecodeError"
_TRITON_CACHE = r"triton[/\\]+runtime[/\\]+cache\.py"
_TRITON_COMPILER = r"triton[/\\]+compiler[/\\]+compiler\.py"
_GENERATED = r"[/\\]c[a-z2-7]{51}\.py"
_HELPER = r"__triton_launcher|cuda_utils|hip_utils"
_AUTOTUNE = r"autotune_cache|remote_cache\.py|best_config|check_disk_cache|autotuner\.py|get_local_cache|load_cached_autotuning"
_LONG_WINDOWS_PATH = r"[A-Za-z]:[\\/](?:\\\\|[^'\"\\]|\\(?!\\)){257,}"
_TOO_LONG = r"\[Errno (36|63)\]|File name too long|ENAMETOOLONG"
_NOT_TRITONS = r"^(?![\s\S]*(triton[/\\_]|__grp__|tmp\.pid_|[/\\][\w-]{32,64}[/\\]))"
_BUNDLER = r"Cubin file saved by TritonBundler not found"
_EXCEPTION = r"(Error|Exception|StopIteration|Timeout|Failed)(: |\s*$)"
_COMPILED_CODE = rf"({_GENERATED}|aot_compile\.py|output_code\.py|runtime_wrappers\.py|piecewise_backend\.py|compilation[/\\]caching\.py|<eval_with_key>)"
_SHAPE = r"expected size \d+==\d+|size of tensor a \(|shapes cannot be multiplied|is invalid for input of size|must have same reduction dim|ConstraintViolationError|GuardOnDataDependentSymNode|Sizes of tensors must match|Attempting to broadcast|wrong number of dimensions|size mismatch|index out of bounds"
# What a launcher says once a worker has failed.
_AFTERMATH = r"ChildFailedError|ProcessRaisedException|ProcessExitedException|Engine(Core| core) (initialization failed|encountered)|EngineDeadError|WorkerProc initialization failed|RayTaskError|CalledProcessError|CancelledError"
_NOT_OF_THE_CODE = rf"{_AFTERMATH}|CompilationError|InductorError|BackendCompilerFailed|\[Errno "
_FILE_FAULT = (
    r"\[Errno (1|2|13|16|17|20|26|28|30|39|116|122)\]|Permission denied|Read-only file system|Stale (NFS )?file handle"
    r"|No such file|No space left|quota exceeded|file too short|invalid ELF|undefined symbol"
    rf"|could not be acquired|data was truncated|Ran out of input|{_JSON}"
)
# A missing header or program, a file of an installed package, or a warning that names its own source.
_NOT_OF_A_CACHE = r"\.(h|cuh|hpp): No such file|directory: '([\w+-]+|\S*/bin/[\w+-]+|\S*-packages/\S*)'|\.py:\d+: \w*Warning: "


def _tool_signatures(tool: Tool) -> list[Signature]:
    other = Signature("other-cache", _FILE_FAULT, unless=_NOT_OF_A_CACHE, case=tool.name)
    return [
        other._replace(also=tool.paths),
        other._replace(line=r"SyntaxError|IndentationError|cannot contain null", frame=tool.paths),
        *([other._replace(line=tool.messages, unless="")] if tool.messages else []),
        *([other._replace(frame=tool.code)] if tool.code else []),
    ]


SIGNATURES = (
    S(LOADED, r"Directly load (AOT compilation|the compiled graph)|(fx graph|AOTAutograd) cache hit for key"),
    S(EXTENSIONS, r"Using .* as PyTorch extensions root"),
    S(TUNING, r"tuning results from "),
    *(signature for tool in TOOLS for signature in _tool_signatures(tool)),
    # Names and paths.
    S("name-too-long", rf"({_TOO_LONG}).*: '/", near=_NOT_TRITONS, in_cache=True, case="back end"),
    S("name-too-long", _TOO_LONG, in_cache=True),
    S("path-too-long", r"\[WinError 206\]|filename or extension is too long|error C1083: Cannot open compiler generated|LNK1104.{200}", in_cache=True),
    S("path-too-long", rf"({_NOT_FOUND}|\[Errno 22\]|\[WinError 123\]).*{_LONG_WINDOWS_PATH}", in_cache=True),
    S("path-too-long", rf"({_NOT_FOUND}).*[A-Za-z]:[\\/].*tmp\.pid_", in_cache=True),
    S("path-too-long", rf"DLL load failed while importing ({_HELPER}).*too long"),
    # The directory.
    S("concurrent-race", r"Stale (NFS )?file handle|\[Errno (116|16|26|39)\]|Device or resource busy|Text file busy|\.nfs[0-9a-f]{16}", in_cache=True),
    S("concurrent-race", r"Timeout.*[/\\]locks[/\\].*\.lock", in_cache=True),
    S("rename-refused", r"\[WinError (183|32)\]|\[WinError 5\].*->", in_cache=True),
    S("rename-refused", r"\[WinError 5\]", near=r"os\.(replace|rename)|\.rename\(|write_atomic|in put\b", in_cache=True),
    S("dir-unquoted", r"(\+\+|ld|cc1plus|collect2)\S*: (fatal )?error: ", near=r"\+\+\S* /[^ '\"\n]*[ '\"](?!-)[^\n]{0,4096}?/tmp\w{8}/header\.hpp -|error: [a-z ]*/\S+/tmp\w{8}/header\.(hpp|i)( -|: No such file)", case="TMPDIR", garbles_path=True),
    S("dir-unquoted", r"ValueError: No closing quotation", near=r"in _precompile_header", case="TMPDIR", garbles_path=True),
    S("dir-unquoted", r"(\+\+|ld|cc1plus|collect2)\S*: (fatal )?error: ", near=r"(?m)\+\+\S* /[^ '\"\n]*(?<!\.cpp)(?<!\.o)[ '\"](?!-)[^\n]{0,4096}?/c[a-z2-7]{51}\.[\w.]*cpp -", garbles_path=True),
    S("dir-unquoted", r"ld\S*: (error: )?cannot (find|open) \S+/c[a-z2-7]{51}\.[\w.]*cpp -", garbles_path=True),
    S("dir-unquoted", r"ValueError: No closing quotation", near=r"cpp_builder", garbles_path=True),
    # The source was just written. Either it was removed, or torch dropped a backslash from its path.
    S("concurrent-race", r"(cc1plus|\+\+\S*): (fatal )?error: /\S+/c[a-z2-7]{51}\.[\w.]*cpp: No such file", alternative="dir-unquoted"),
    S("dir-noexec", r"failed to map segment from shared object|cannot apply additional memory protection", in_cache=True),
    S("dir-full", r"\[Errno (28|122)\]|No space left on device|Disk quota exceeded|\[WinError 112\]", unless=r"writing to /\S+/cc\w{6}\.", in_cache=True),
    S("locks-unwritable", r"(\[Errno (1|13|30)\]|PermissionError).*[/\\]locks\b", in_cache=True),
    S("dir-unwritable", r"(\[Errno (1|13)\]|Permission denied).*: '/(tmp|var/tmp|dev/shm)/", in_cache=True, case="shared"),
    S("dir-unwritable", r"\[Errno (1|13|20|30)\]|PermissionError|Read-only file system|\[WinError 5\]|Permission denied", near=r"^(?![\s\S]*(rmtree|remove temporary))", in_cache=True),
    S("dir-unwritable", r"Could not create or locate cache dir|No usable temporary directory"),
    S("user-unnamed", r"getpwuid\(\): uid not found|No username set in the environment"),
    S("cache-manager", r"No module named '?cachedoctor_hook|TRITON_CACHE_MANAGER.*(not of type|isn't of the form)|Error.*custom (Triton )?cache manager"),
    S("cache-disabled", r"redis not available", near=r"remote.cache", case="redis", warning=True),
    S("cache-disabled", r"No module named '?redis", near=_TRITON_CACHE, case="redis"),
    S("cache-disabled", r"Unable to instantiate RemoteCacheManager|KeyError: 'TRITON_REMOTE_CACHE_BACKEND'", case="no back end"),
    S("cache-disabled", r"torch\.compile cache is disabled|force disabled by \S*force_disable_caches", weak=True, warning=True),
    # Libraries.
    S("library-corrupt", r"file too short|invalid ELF header|ELF load command|cannot read file data|object file has no (dynamic section|loadable segments)|\[WinError 193\]", in_cache=True),
    S("library-corrupt", r"'at::vec' has not been declared", alternative="dir-noexec"),
    S("library-foreign", rf"DLL load failed while importing ({_HELPER}|kernel)\b"),
    S("library-foreign", r"torch_extensions.*undefined symbol", case="extension"),
    S("library-foreign", r"undefined symbol|(GLIBC|GLIBCXX|CXXABI)_[0-9.]+'? not found|wrong ELF class|Module use of python3\d+\.dll|\[WinError 12[67]\]", in_cache=True),
    S("library-foreign", r"Error: lib(?!cuda\.so\.1)[^/\s]+: cannot open shared object file", in_cache=True),
    # The loader says this of a file for another processor, as it does of one that is gone.
    S("library-foreign", rf"Error: /\S*({_HELPER})\S*\.so: cannot open shared object file: No such", in_cache=True, case="processor", alternative="concurrent-race"),
    S("concurrent-race", r"Error: /\S+\.so: cannot open shared object file: No such", in_cache=True, alternative="library-foreign"),
    S("library-foreign", r"PY_SSIZE_T_CLEAN macro must be defined", near=r"triton|_inductor"),
    S("header-corrupt", r"cannot read PCH file|while reading precompiled header|\.gch: (not a PCH|too short)|malformed or corrupted (AST|precompiled)"),
    # A byte that can begin a character of UTF-8 is no sign of damage.
    S("locale", r"'(ascii|charmap|gbk|cp\d+)' codec can't (encode|decode byte 0x[c-e])", near=r"triton|_inductor|InductorError"),
    # Entries.
    # A graph unpacks its bundle just before this, unless vLLM saved it or another device compiled it.
    S("member-missing", rf"{_BUNDLER}.*(torch_compile_cache|[/\\]triton[/\\][1-9])", alternative="bundle-incomplete", warning=True),
    S("bundle-incomplete", _BUNDLER, warning=True),
    S("bundle-incomplete", r"Failed to reload cubin file", weak=True, warning=True),
    S("member-missing", r"Unknown key: \\?'(cubin|hsaco|ptx)"),
    S("member-missing", r"KeyError: '(cubin|hsaco)'", frame=r"^$|-packages|triton|_inductor"),
    S("manifest-corrupt", r"'list' object has no attribute '(items|get)'", near=_TRITON_CACHE),
    S("manifest-corrupt", _JSON_OR_TEXT, near=r"(triton|cachedoctor_hook).* in get_group|grp_data"),
    S("autotune-corrupt", _JSON_OR_TEXT, near=_AUTOTUNE),
    S("manifest-corrupt", _JSON_OR_TEXT, near=_TRITON_CACHE),
    S("cache-damaged", r"UnicodeDecodeError", near=_TRITON_COMPILER),
    S("metadata-corrupt", _JSON, near=_TRITON_COMPILER),
    S("metadata-corrupt", r"Field names cannot start with an underscore|KeyError: '(target|cluster_dims)'|'KernelMetadata' object has no attribute '(name|shared|num_warps)'", near=_TRITON_COMPILER),
    S("cache-damaged", rf"(InductorError|raised).*({_JSON})", weak=True),
    S("cache-damaged", _JSON, in_cache=True, weak=True),
    # Serialized files, and vLLM's.
    S("artifact-corrupt", r"Bytes object is corrupted, checksum does not match|Input data is too short to contain checksum"),
    S("artifact-corrupt", r"Compiling model again due to a load failure.*(truncated|corrupted|invalid load key|Ran out of input)", warning=True),
    S("entry-partial", r"failed to get the (hash|file path) of the compiled graph|vLLM failed to compile the model\. The most likely", case="vLLM", alternative="cache-disabled"),
    S("entry-suspect", r"standalone compile artifacts\. num_artifacts=0\b", case="empty", path_from=LOADED, warning=True),
    S("handle-stale", rf"({_NOT_FOUND}|AssertionError|No such file).*artifact_shape_", alternative="handle-dangling"),
    S("handle-dangling", rf"({_NOT_FOUND}|AssertionError|No such file).*artifact_compile_range_", alternative="handle-stale"),
    S("handle-dangling", r"Inductor cache lookup failed\. Please remove"),
    S("handle-dangling", r"AssertionError|FXGraphCacheMiss", near=r"standalone_compile\.py.* in (_load_impl|_prepare_load|load)\b"),
    S("lock-stale", r"Waited on lock file", path_from=EXTENSIONS),
    S("lock-stale", r"KeyboardInterrupt", near=r"file_baton\.py", path_from=EXTENSIONS),
    # Inductor's files.
    S("graph-corrupt", r"pickle data was truncated|UnpicklingError|EOFError: Ran out of input", near=r"codecache\.py|autograd_cache\.py|fx ?graph|aotautograd|InductorError"),
    S("graph-corrupt", r"(fx graph|AOTAutograd) cache unable to load", warning=True),
    S("source-corrupt", r"compile_tasks\.c[a-z2-7]{51}' has no attribute"),
    S("source-corrupt", r"SyntaxError|IndentationError|source code (string )?cannot contain null", near=rf"{_GENERATED}|vllm_compile_cache|initialize_cache|_reload_python_module"),
    S("source-corrupt", r"\.cpp:[0-9:]+ error: (expected .* at end of input|unterminated )", in_cache=True),
    S("graph-stale", r"CUDA driver error: file not found"),
    S("graph-stale", r"(file not found|No such file|FILE_NOT_FOUND).*[/\\]c[a-z2-7]{51}\.(cubin|hsaco|h)\b|c[a-z2-7]{51}\.h: No such file"),
    S("concurrent-race", rf"({_NOT_FOUND}).*\.tmp\.pid_\d+_\w+'\s*$", near=r"in read_(bytes|text)\b", in_cache=True, case="old Triton"),
    # Triton has just seen each file that it opens, so one that is gone was taken away.
    S("concurrent-race", r"source code not available|could not get source code|@jit functions should be defined in a Python file", near=r"_inductor|InductorError|c[a-z2-7]{51}"),
    S("concurrent-race", rf"{_NOT_FOUND}|cannot open shared object file: No such", in_cache=True, near=r"tmp\.pid_|\.tmp\b|c[a-z2-7]{51}|[/\\][\w-]{43,64}[/\\]|[/\\][0-9a-f]{32}[/\\]"),
    S("tunableop-mismatch", r"results validator check failed|Failed validator|validation: expect .* to match|key=\".*\" is not provided for validation", path_from=TUNING, warning=True),
    S("tunableop-corrupt", r"could not parse line|could not find op ", near=r"(?i)tunable", path_from=TUNING, warning=True),
    # The toolchain and the GPU.
    S("python-headers-missing", r"Python\.h'?:? (No such file|file not found|not found)|include file:? 'Python\.h'|(fatal error|C1083).*Python\.h|cannot open file 'python3\d*\.lib'"),
    S("triton-missing", r"\bTritonMissing\b(?!\()|Cannot find a working triton installation|No module named '?triton'?\s*$|DLL load failed while importing libtriton"),
    S("gpu-too-old", r"\bGPUTooOldForTriton\b(?!\()|too old to be supported by the triton|only supports devices of CUDA Capability"),
    S("gpu-too-new", r"Value 'sm_\w+' is not defined for option 'gpu-name'|'(sm_|gfx)\w+' is not a recognized processor|computeCapability not supported", is_whole_story=True),
    S("compiler-missing", r"\bInvalidCxxCompiler\b(?!\()|No working C\+\+ compiler|Failed to find C compiler|Compiler: \S+ is not found|No such file or directory: '(\S*/)?(gcc|g\+\+|cc|clang|cl)'"),
    S("triton-mismatch", r"cannot import name '\w+' from 'triton|module 'triton[\w.]*' has no attribute|No module named 'triton\.\w|'(CompiledKernel|KernelMetadata)' object has no attribute '(?!module|name)\w+"),
    S("gpu-missing", r"0 active drivers|Found no NVIDIA driver|No (CUDA|HIP) GPUs are available|libcuda\.so cannot found"),
    S("torch-build", r"no kernel image is available|invalid device function", near=r"^(?![\s\S]*([Tt]riton|_inductor|InductorError))"),
    S("wrong-gpu", r"device kernel image is invalid|no kernel image is available|CUDA_ERROR_(NO_BINARY_FOR_GPU|INVALID_IMAGE)|hipErrorNoBinaryForGpu|PTX was compiled with an unsupported toolchain|invalid device function"),
    S("kernel-global", r"Cannot access global variable|Global variable \w+ has changed since we compiled|Unsupported function referenced"),
    S("compile-failed", r"cannot find -l\w+|fatal error: (omp|cuda|stdlib|crt/\w+)\.h|ptxas fatal"),
    # Not the cache.
    S("host-shared-memory", r"insufficient shared memory|out of shared memory|DataLoader worker.*Bus error"),
    S("worker-crash", r"DataLoader worker .*(is killed by signal|exited unexpectedly)|Unexpected (segmentation fault|floating-point exception) encountered in worker"),
    S("shared-memory", r"out of resource: |OutOfResources(?!\()|too many resources requested|No valid triton configs"),
    S("out-of-memory", r"OutOfMemoryError|(CUDA|HIP)\]?:? (error: )?out of memory|CUDA_ERROR_OUT_OF_MEMORY|can't allocate memory|std::bad_alloc|Killed signal terminated program|oom-kill|OOMKilled"),
    S("entry-suspect", _EXCEPTION, unless=_NOT_OF_THE_CODE, is_raised=True, near=_COMPILED_CODE, after=LOADED, path_from=LOADED, weak=True, case="loaded"),
    S("shape-error", _SHAPE, in_generated_code=True, case="generated"),
    S("shape-error", _SHAPE),
    S("kernel-fault", r"illegal memory access|device-side assert triggered|misaligned address|Memory access fault by GPU"),
    S("lowering-error", r"\b(LoweringException|SubgraphLoweringException|MissingOperatorWith(out)?Decomp|OperatorIssue|CppWrapperCodegenError|CppWrapperCodeGenError)\b(?!\()|C\+\+ wrapper codegen error"),
    S("lowering-error", r"CompilationError(?!\()|PassManager::run failed|torch\._dynamo\.exc\.(Unsupported|TorchRuntimeError)|UnsupportedLanguageConstruct", weak=True),
    # Wrappers and bare signals, which say little by themselves.
    S("compile-failed", r"\b(Cpp|CUDA|XPU)CompileError\b(?!\()|C\+\+ compile error", weak=True, case="unread"),
    S("compile-failed", r"CalledProcessError.*(gcc|g\+\+|clang|\bcc\b|cl\.exe|tcc|ptxas)", weak=True, case="unread"),
    S("cache-damaged", r"Bus error|SIGBUS|Segmentation fault|SIGSEGV", near=r"triton|_inductor|create_module", weak=True),
    S("cache-damaged", r"Bus error|SIGBUS", weak=True, case="signal"),
    S("inductor-error", r"\b(InductorError|BackendCompilerFailed)\b(?!\()", weak=True),
    S("entry-suspect", _EXCEPTION, unless=_NOT_OF_THE_CODE, is_raised=True, in_generated_code=True, weak=True),
    S(UNKNOWN, _EXCEPTION, unless=_AFTERMATH, is_raised=True),
    S(UNKNOWN, r"Segmentation fault|\(core dumped\)|Fatal Python error|SIG(SEGV|ABRT|ILL)\b"),
    # No error, but time that a cache should have saved.
    S("autotune-unsaved", r"Triton autotuning for function ", case="timed", weak=True, warning=True),
    S("recompiles", r"Recompiling function |hit config\.(accumulated_)?(recompile|cache_size)_limit|(fx graph|AOTAutograd) cache miss for key|Bypassing (FX Graph Cache|autograd cache)|AUTOTUNE benchmarking takes", weak=True, warning=True),
)  # fmt: skip

# A line is matched against the signatures only if it holds one of these, in lower case.
TRIGGERS = (
    *("error", "errno", "exception", "fail", "cannot", "unable", "not found", "no such", "too "),
    *("stale", "busy", "denied", "space left", "quota", "read-only", "undefined", "invalid"),
    *("of memory", "shared memory", "memory access", "allocate memory", "of resource", "outofres"),
    *("n fault", "sigbus", "sigsegv", "validat", "no valid", "missing", "could not", "oom"),
    *("no module", "no working", "no kernel", "driver", "global variable", "fatal", "assert"),
    *("expect", "mismatch", "truncated", "unknown key", "has no", "operatorissue", "must ", "elf "),
    *("extra data", "unterminated", "bad_alloc", "misaligned", "toolchain", "not been declared"),
    *("tooold", "not available", "should be defined", "timeout", "killed signal"),
    *("waited on lock", "keyboardinterrupt", "cachemiss", "stopiteration", "unsupported"),
    *("directly load", "cache hit for", "cache miss for", "extensions root", "tuning results"),
    *("cache is disabled", "force disabled", "num_artifacts", "recompiling f", "hit config"),
    *("autotuning for f", "autotune benchmarking", "bypassing", "corrupt", "incomplete"),
    *(
        "recognized processor",
        "codec can",
        "checksum",
        "unsloth: ",
        "dataloader worker",
        "core dumped",
        "sigabrt",
        "sigill",
    ),
)
