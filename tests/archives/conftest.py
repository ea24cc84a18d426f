from tests.support.shipping import (  # noqa: F401
    _dummy_keys,
    _minio,
    _no_scratch_is_left,
    folder_store,
    gpu_cache,
    s3,
    saved_host,
    store,
)
