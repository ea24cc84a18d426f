"""A store in S3, GCS or Azure, through obstore.

obstore's messages can hold a key id or a signed URL, so none is shown or chained.
"""

import contextlib
import re
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

from cachedoctor.errors import CacheDoctorError
from cachedoctor.store.backends import LAYOUT, NEXT_LAYOUT, Object, ObjectNotFoundError
from cachedoctor.store.cloud_settings import CREDENTIALS, settings_for, without_empty_variables

_PART = 16 << 20
_PARTS_AT_ONCE = 4
_SILENCE = timedelta(seconds=20)
_HURRIED_SILENCE, _HURRIED_RETRIES = timedelta(seconds=8), timedelta(seconds=12)
# obstore's clock of silence runs while a request is sent, so an upload gets time by its size.
_SLOWEST_BYTES_A_SECOND = 50_000
# These outlast a fleet's `503 SlowDown`, and a few requests that hang.
_RETRIES = {
    "max_retries": 12,
    "retry_timeout": timedelta(seconds=60),
    "backoff": {"init_backoff": timedelta(seconds=1), "max_backoff": timedelta(seconds=4)},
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
    (
        re.compile("certificate|UnknownIssuer", re.I),
        "its certificate is not trusted",
        "Name its authority's file in SSL_CERT_FILE or AWS_CA_BUNDLE",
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
_URL_OR_PATH = re.compile(
    r"https?://(?P<host>[^/\s]*)\S*|(?:path|location) \S+|<(Key|BucketName|Resource)>[^<]*"
)
_UNKNOWN = ("the request failed", "Check the URL, its endpoint and {credentials}")


def _host_alone(match: re.Match[str]) -> str:
    """Keep of an address only what shows that the instance's credentials were asked for."""
    host = match["host"] or ""
    return host if host.startswith(("169.254.", "metadata.google")) else ""


class CloudBackend:
    folder: str | None = None

    def __init__(self, url: str, *, is_hurried: bool = False) -> None:
        try:
            from obstore.store import from_url
        except ImportError:
            raise CacheDoctorError(
                f"{url} needs obstore: `pip install obstore`, or install cachedoctor with its "
                "`cloud` extra."
            ) from None
        self.url, self._scheme = url, url.partition(":")[0]
        self._from_url = from_url
        with without_empty_variables():
            self._settings = settings_for(self._scheme, url)
        self._silence = _HURRIED_SILENCE if is_hurried else _SILENCE
        self._retries = _RETRIES | ({"retry_timeout": _HURRIED_RETRIES} if is_hurried else {})
        self._store = self._client(0)

    def _client(self, extra_seconds: int) -> Any:
        """Return a client that waits that much longer for an answer."""
        # A transfer may take long, so only silence is limited.
        silence = self._silence + timedelta(seconds=extra_seconds)
        limits = {"timeout": timedelta(days=1), "read_timeout": silence}
        settings = {**self._settings, "retry_config": self._retries}
        settings["client_options"] = limits | self._settings["client_options"]
        with self._reporting("open"), without_empty_variables():
            return self._from_url(self.url, **settings)

    @contextlib.contextmanager
    def _reporting(self, verb: str, *, may_be_gone: bool = False) -> Iterator[None]:
        try:
            yield
        except (KeyboardInterrupt, GeneratorExit, SystemExit):
            raise
        # A panic in obstore is no `Exception`.
        except BaseException as error:
            # The names of the bucket and of the objects may hold any word.
            text = _URL_OR_PATH.sub(_host_alone, str(error))
            if may_be_gone and isinstance(error, FileNotFoundError) and not _NO_BUCKET.search(text):
                raise ObjectNotFoundError from None
            cause, step = next((row[1:] for row in _CAUSES if row[0].search(text)), _UNKNOWN)
            code = re.search("<Code>([A-Za-z]{1,40})</Code>", text)
            cause += f" ({code[1]})" if code else ""
            step = step.format(credentials=CREDENTIALS[self._scheme])
            raise CacheDoctorError(f"Cannot {verb} {self.url}: {cause}. {step}.") from None

    def exists(self) -> bool:
        """Return True: a prefix needs no making, and a missing bucket fails the first request."""
        return True

    def list(self) -> list[Object]:
        """List the folders of our layouts alone. obstore fails on some names that others write."""
        with self._reporting("list"):
            for layout in (LAYOUT, NEXT_LAYOUT):
                items = (
                    item for page in self._store.list(layout, chunk_size=1000) for item in page
                )
                if found := [
                    Object(o["path"], o["size"], o["last_modified"].timestamp()) for o in items
                ]:
                    return found
            return []

    def read(self, name: str) -> Iterator[bytes]:
        """Read an object, and go on where a dropped download stopped. An object never changes."""
        offset = 0
        while True:
            start, options = offset, {"range": {"offset": offset}} if offset else {}
            try:
                with self._reporting("read", may_be_gone=True):
                    for chunk in self._store.get(name, options=options).stream(
                        min_chunk_size=1 << 20
                    ):
                        offset += len(chunk)
                        yield bytes(chunk)
                return
            except CacheDoctorError:
                if offset == start:
                    raise

    def write(self, name: str, chunks: Iterator[bytes], size: int) -> None:
        # An iterator is always sent in parts, which takes three requests at least.
        content = chunks if size > _PART else b"".join(chunks)
        extra_seconds = min(size, _PART) // _SLOWEST_BYTES_A_SECOND
        client = self._client(extra_seconds) if extra_seconds else self._store
        with self._reporting("write to"):
            client.put(name, content, chunk_size=_PART, max_concurrency=_PARTS_AT_ONCE)

    def delete(self, name: str) -> None:
        with (
            contextlib.suppress(ObjectNotFoundError),
            self._reporting("delete from", may_be_gone=True),
        ):
            self._store.delete(name)
