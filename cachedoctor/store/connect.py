"""What every command on a store begins with."""

import json
import os
import re
from urllib.parse import unquote

from cachedoctor import words
from cachedoctor.caches.locate import holds_cache, is_store
from cachedoctor.core.arguments import StrPath, is_url, path_argument
from cachedoctor.core.finding import Finding, finding
from cachedoctor.core.requirements import Fingerprint
from cachedoctor.core.results import Transfer
from cachedoctor.errors import CacheDoctorError, as_error, required
from cachedoctor.store.backends import Backend, FolderBackend
from cachedoctor.store.cloud import CloudBackend
from cachedoctor.store.index import GRAPH, KERNEL, IndexEntry
from cachedoctor.store.packs import DamagedPack, Store
from cachedoctor.system import files, paths
from cachedoctor.system.interpreter import Interpreter
from cachedoctor.system.pool import Pool
from cachedoctor.transfer.dest_path import is_named_as_packed

_SAVE = "Save one on a node with `cachedoctor fingerprint > FILE`."
_CLOUDS = ("s3", "gs", "az")
_MISTYPED_URL = re.compile(r"[\w.@-]{2,}:|(s3|gs|az|file)//|-$")


def fingerprint(*, python: StrPath | None = None) -> Fingerprint:
    """Return this host's fingerprint, which `push` and `pull` go by."""
    return _read_fingerprint(Interpreter(python))


def _read_fingerprint(interpreter: Interpreter) -> Fingerprint:
    host = Fingerprint.of(interpreter)
    if interpreter.torch_error:
        raise CacheDoctorError(
            f"{interpreter.path} cannot import torch: {interpreter.torch_error}. Name the job's "
            "interpreter with --python, or give a saved --fingerprint."
        )
    return host


def resolve_fingerprint(
    saved: Fingerprint | StrPath | None, interpreter: Interpreter, pool: Pool
) -> Fingerprint:
    if isinstance(saved, Fingerprint):
        return saved
    if saved is None:
        pool.report("Asking the interpreter", 0, 1)
        return _read_fingerprint(interpreter)
    path = path_argument("--fingerprint", saved)
    with as_error(_SAVE):
        data = files.read(os.path.realpath(path), files.MAX_JSON)
    try:
        return Fingerprint.from_json(json.loads(data))
    except (json.JSONDecodeError, UnicodeError, RecursionError):
        raise CacheDoctorError(f"{path} is not valid JSON. {_SAVE}") from None
    except ValueError as error:
        raise CacheDoctorError(f"{path} {error}. {_SAVE}") from None


def open_store(url: StrPath, pool: Pool, *, missing_ok: bool) -> Store:
    store = Store(connect(os.fspath(url)), pool)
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
    roles, traffic = [entry.role for entry in entries], store.traffic
    return Transfer(
        store.url,
        len(entries),
        roles.count(KERNEL),
        roles.count(GRAPH),
        traffic.requests,
        traffic.received,
        traffic.sent,
    )


def connect(url: str) -> Backend:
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
        return CloudBackend(url.rstrip("/"))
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
