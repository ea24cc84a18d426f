"""Hypothesis strategies for damaged files, odd JSON and values like Inductor's graphs."""

from hypothesis import strategies as st

JSON_KEYS = [
    *("child_paths", "k.json", "name", "hash", "target", "backend", "arch"),
    *("num_warps", "shared", "cluster_dims", "num_ctas", "tensordesc_meta"),
]
JSON_SCALARS = [None, True, -1, 2, 1e999, "", "k.json", "a/b\\c", "cuda", "zz"]
# Pickle writes a longer string outside its frames.
OVER_A_FRAME = 70_000


def mutations(data):
    """`data` with up to 20 bytes changed, and perhaps cut short. Parse these; never run them."""
    size = len(data)
    # Headers and tables lie at the two ends.
    regions = range(min(64, size)), range(size), range(max(0, size - 900), size)
    offset = st.one_of([st.integers(region[0], region[-1]) for region in regions])
    byte = st.sampled_from([0, 0xFF]) | st.integers(0, 0xFF)
    edits = st.lists(st.tuples(offset, byte), min_size=1, max_size=20)

    def apply(edits, length=size):
        changed = bytearray(data)
        for at, value in edits:
            changed[at] = value
        return bytes(changed[:length])

    return st.builds(apply, edits) | st.builds(apply, edits, st.integers(0, size - 1))


def _nested(leaves, containers, depth=3):
    """Leaves in containers to a fixed depth, which draws much faster than `st.recursive`."""
    values = leaves
    for _ in range(depth):
        values = leaves | containers(values)
    return values


def json_values():
    """JSON of any shape, made of the keys and values that Triton's files hold."""

    def containers(inner):
        keys = st.sampled_from(JSON_KEYS)
        return st.lists(inner, max_size=2) | st.dictionaries(keys, inner, max_size=2)

    return _nested(st.sampled_from(JSON_SCALARS), containers)


def module_path(root):
    return f"{root}/ab/cab{'a' * 49}.py"


def graph_leaves(root):
    """Paths under `root`, strings that only look like them, and payloads of every width."""
    module = module_path(root)
    strings = [module, root, root + "2/other", f"# {module}", "\xe9\ud800"]
    unframed_path = f"{root}/{'x' * OVER_A_FRAME}"
    payloads = [b"/old/bytes", bytes(9), bytes(OVER_A_FRAME), "x" * 9, "x" * OVER_A_FRAME]
    return [*strings, unframed_path, *payloads, 2**70, 1.5, None]


def graph_values(root):
    """Nested values to pickle, in which some objects occur twice."""

    def containers(inner):
        lists = st.lists(inner, min_size=1, max_size=3)
        shared = lists.map(lambda items: (items, items))
        keyed = lists.map(lambda items: {module_path(root): items})
        return lists | shared | keyed

    return _nested(st.sampled_from(graph_leaves(root)), containers)
