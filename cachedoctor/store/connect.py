"""What every command on a store begins with."""

import os
import re
from urllib.parse import unquote

from cachedoctor import words
from cachedoctor.caches.locate import holds_cache, is_store
from cachedoctor.core.arguments import StrPath, is_url
from cachedoctor.core.finding import Finding, finding
from cachedoctor.core.results import Transfer
from cachedoctor.errors import CacheDoctorError, required
from cachedoctor.store.backends import Backend, FolderBackend
from cachedoctor.store.cloud import CloudBackend
from cachedoctor.store.index import GRAPH, KERNEL, RECORD, IndexEntry
from cachedoctor.store.packs import DamagedPack, Store
from cachedoctor.system import paths
from cachedoctor.system.pool import Pool
from cachedoctor.transfer.dest_path import is_named_as_packed

_CLOUDS = ("s3", "gs", "az")
_MISTYPED_URL = re.compile(r"[\w.@-]{2,}:|(s3|gs|az|file)//|-$")


def open_store(url: StrPath, pool: Pool, *, missing_ok: bool, is_hurried: bool = False) -> Store:
    """Open a store. If a job is waiting, `is_hurried` gives a failing request up sooner."""
    store = Store(connect(os.fspath(url), is_hurried=is_hurried), pool)
    if store.folder and not is_url(os.fspath(url)):
        _check_plain_path(store.folder)
    if not (missing_ok or store.exists()):
        raise CacheDoctorError(
            f"{store.url} does not exist. Check the URL and its mount, or pass --missing-ok if "
            "nothing may have been pushed yet."
        )
    return store


def _check_plain_path(path: str) -> None:
    """Raise if the path given for a store is a file, is named as an archive or holds a cache.

    Someone who forgets the store must not find packs written into their cache.
    """
    if os.path.isfile(path) or is_named_as_packed(path):
        raise CacheDoctorError(
            f"{path} is no folder, and so no store. `cachedoctor migrate` packs and unpacks files."
        )
    if os.path.isdir(path) and not is_store(path) and holds_cache(path):
        raise CacheDoctorError(
            f"{path} holds a cache, and is no store. Name the store too, as a folder or a URL."
        )


def damaged_pack_finding(store: Store, pack: DamagedPack, *, is_harmless: bool = False) -> Finding:
    return finding(
        "pack-corrupt",
        f"{store.url}/{pack.name}",
        f"It {pack.problem}.",
        severity="warning" if is_harmless or not pack.objects else None,
        advice=pack.advice or f"`{words.command('compact', store.url)}` removes it.",
    )


def summarize_transfer(store: Store, entries: list[IndexEntry]) -> Transfer:
    roles, traffic = [entry.role for entry in entries if entry.role != RECORD], store.traffic
    return Transfer(
        store.url,
        len(roles),
        roles.count(KERNEL),
        roles.count(GRAPH),
        traffic.requests,
        traffic.received,
        traffic.sent,
    )


def connect(url: str, *, is_hurried: bool = False) -> Backend:
    scheme, separator, rest = required("URL", url).partition("://")
    # Nothing of such a URL is repeated in a message.
    if separator and scheme != "file" and re.search(r"[@?#]", rest):
        raise CacheDoctorError(
            "The URL has a login or a query in it. Give credentials in environment variables."
        )
    if scheme == "file" and separator:
        return FolderBackend(url.rstrip("/"), _parse_file_url(rest))
    if not separator and not _MISTYPED_URL.match(url):
        path = paths.abspath(os.path.expanduser(url))
        return FolderBackend(path, path)
    if scheme in _CLOUDS and {"", ".", ".."}.isdisjoint(rest.rstrip("/").split("/")):
        return CloudBackend(url.rstrip("/"), is_hurried=is_hurried)
    raise CacheDoctorError(
        "A store is a folder, file:///FOLDER, s3://BUCKET/PREFIX, gs://BUCKET/PREFIX or "
        "az://CONTAINER/PREFIX."
    )


def _parse_file_url(rest: str) -> str:
    """Return the path of a URL, given what follows `file://`."""
    path = re.sub("^localhost(?=/)", "", rest)
    path = path[1:] if os.name == "nt" and paths.is_windows(path[1:]) else path
    if not paths.is_absolute(path) or "\0" in unquote(path):
        raise CacheDoctorError("The URL names no absolute path. Write file:///FOLDER.")
    return paths.abspath(unquote(path, errors="surrogateescape"))
