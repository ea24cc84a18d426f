"""A store in S3, GCS or Azure, through obstore.

obstore's messages can hold a key id or a signed URL, so none is shown or chained.
"""

import contextlib
import os
import re
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

from cachedoctor.errors import CacheDoctorError
from cachedoctor.store.backends import Object, ObjectNotFoundError

_PART = 16 << 20
_PARTS_AT_ONCE = 4
_SILENCE = timedelta(seconds=20)
_RETRIES = {
    "max_retries": 5,
    "retry_timeout": timedelta(seconds=15),
    "backoff": {"init_backoff": timedelta(seconds=0.1), "max_backoff": timedelta(seconds=2)},
}
_ENDPOINTS = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")
_S3_KEYS = (
    "AWS_ACCESS_KEY_ID",
    "AWS_WEB_IDENTITY_TOKEN_FILE",
    "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",
    "AWS_CONTAINER_CREDENTIALS_FULL_URI",
    "AWS_SKIP_SIGNATURE",
)
_CREDENTIALS = {
    "s3": "AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY, AWS_REGION and any AWS_SESSION_TOKEN",
    "gs": "GOOGLE_APPLICATION_CREDENTIALS",
    "az": "AZURE_STORAGE_ACCOUNT_NAME and AZURE_STORAGE_ACCOUNT_KEY",
}
_NO_BUCKET = re.compile("NoSuchBucket|ContainerNotFound|InvalidBucketName")
# The first of these that an error matches is its cause.
_CAUSES = [
    (_NO_BUCKET, "its bucket does not exist", "Check the URL, or create the bucket"),
    (
        re.compile(r"169\.254\.|metadata\.google|token request", re.I),
        "no credentials were found",
        "Set {credentials}",
    ),
    (re.compile("RequestTimeTooSkewed"), "this host's clock is wrong", "Set the clock"),
    (
        re.compile("redirect|AuthorizationHeaderMalformed", re.I),
        "its bucket is in another region",
        "Set AWS_REGION",
    ),
    (
        re.compile(r"status code: 40[13]|ExpiredToken|InvalidToken"),
        "the credentials were refused",
        "Check {credentials}, and what they may do there",
    ),
    (re.compile("status code: 5[0-9][0-9]|status code: 429"), "the server failed", "Try again"),
    (
        re.compile("error sending request|timed? ?out|connect|response body", re.I),
        "it does not answer",
        "Check its address and the network, and try again",
    ),
]
_UNKNOWN = ("the request failed", "Check the URL, its endpoint and {credentials}")


class CloudBackend:
    folder: str | None = None

    def __init__(self, url: str) -> None:
        try:
            from obstore.store import from_url
        except ImportError:
            raise CacheDoctorError(
                f"{url} needs obstore: `pip install obstore`, or install cachedoctor with its "
                "`cloud` extra."
            ) from None
        self.url, self._scheme = url, url.partition(":")[0]
        _refuse_line_breaks()
        # A transfer may take long, so only silence is limited.
        client: Any = {"timeout": timedelta(days=1), "read_timeout": _SILENCE}
        settings: dict[str, Any] = {"client_options": client, "retry_config": _RETRIES}
        if self._scheme == "s3":
            _require_s3_keys(url)
            if endpoint := _s3_endpoint():
                client["allow_http"] = endpoint.startswith("http://")
                settings["endpoint"] = endpoint
        with self._reporting("open"):
            self._store = from_url(url, **settings)

    @contextlib.contextmanager
    def _reporting(self, verb: str, *, may_be_gone: bool = False) -> Iterator[None]:
        try:
            yield
        except (KeyboardInterrupt, GeneratorExit, SystemExit):
            raise
        # A panic in obstore is no `Exception`.
        except BaseException as error:
            text = str(error)
            if may_be_gone and isinstance(error, FileNotFoundError) and not _NO_BUCKET.search(text):
                raise ObjectNotFoundError from None
            cause, step = next((row[1:] for row in _CAUSES if row[0].search(text)), _UNKNOWN)
            code = re.search("<Code>([A-Za-z]{1,40})</Code>", text)
            cause += f" ({code[1]})" if code else ""
            step = step.format(credentials=_CREDENTIALS[self._scheme])
            raise CacheDoctorError(f"Cannot {verb} {self.url}: {cause}. {step}.") from None

    def exists(self) -> bool:
        """Return True: a prefix needs no making, and a missing bucket fails the first request."""
        return True

    def list(self) -> list[Object]:
        with self._reporting("list"):
            found = (item for page in self._store.list(chunk_size=1000) for item in page)
            return [Object(o["path"], o["size"], o["last_modified"].timestamp()) for o in found]

    def read(self, name: str) -> Iterator[bytes]:
        with self._reporting("read", may_be_gone=True):
            yield from map(bytes, self._store.get(name).stream(min_chunk_size=1 << 20))

    def write(self, name: str, chunks: Iterator[bytes], size: int) -> None:
        # An iterator is always sent in parts, which takes three requests at least.
        content = chunks if size > _PART else b"".join(chunks)
        with self._reporting("write to"):
            self._store.put(name, content, chunk_size=_PART, max_concurrency=_PARTS_AT_ONCE)

    def delete(self, name: str) -> None:
        with (
            contextlib.suppress(ObjectNotFoundError),
            self._reporting("delete from", may_be_gone=True),
        ):
            self._store.delete(name)


def _refuse_line_breaks() -> None:
    """Raise if a credential has a line break or another unprintable character.

    A secret that was read from a file often ends with one, and obstore panics at it.
    """
    for name, value in os.environ.items():
        if (
            re.fullmatch("(AWS|AZURE)_\\w*(KEY|KEY_ID|TOKEN|REGION)", name)
            and not value.isprintable()
        ):
            raise CacheDoctorError(f"{name} has a line break or the like in it. Take that out.")


def _s3_endpoint() -> str | None:
    endpoint = next(filter(None, map(os.environ.get, _ENDPOINTS)), None)
    if endpoint and not re.fullmatch(r"https?://[^\s/@]+(/\S*)?", endpoint):
        raise CacheDoctorError(
            "AWS_ENDPOINT_URL is no plain URL. Write it as https://HOST or http://HOST:PORT."
        )
    return endpoint


def _require_s3_keys(url: str) -> None:
    """Raise if there are no keys and the instance's metadata service is turned off.

    Without keys obstore asks that service, even if it is turned off.
    """
    is_off = os.environ.get("AWS_EC2_METADATA_DISABLED", "").lower() == "true"
    if is_off and not any(map(os.environ.get, _S3_KEYS)):
        raise CacheDoctorError(
            f"Cannot open {url}: no credentials were found. Set {_CREDENTIALS['s3']}."
        )
