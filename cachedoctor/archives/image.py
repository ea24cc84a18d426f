"""OCI images in an archive or a folder. A registry is left to skopeo, crane and oras."""

import hashlib
import json
import os
import platform
import posixpath
import re
from collections.abc import Container, Iterator, Mapping
from typing import Any, NamedTuple

from cachedoctor.archives import archive, streams
from cachedoctor.archives.streams import Digest, Meter, Write
from cachedoctor.archives.tar_reader import InvalidArchiveError
from cachedoctor.archives.tar_writer import ArchiveSpec, TarWriter
from cachedoctor.archives.unpacker import Unpacker, safe_member_name
from cachedoctor.system import disk, files, paths

LAYOUT = "oci-layout"
_INDEX, DOCKER_MANIFEST = "index.json", "manifest.json"
_ROOT_LABEL = "io.cachedoctor.root"
_TYPE = "application/vnd.oci.image."
_CREATED = "1980-01-01T00:00:00Z"
_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}
_MAX_NESTING, _MAX_PARTS = 3, 256
_WHITEOUT, _OPAQUE = ".wh.", ".wh..wh..opq"


def _blob_name(digest: str) -> str:
    if not re.fullmatch("sha256:[0-9a-f]{64}|sha512:[0-9a-f]{128}", digest):
        raise InvalidArchiveError("names a part by something other than its SHA-256 or SHA-512")
    return "blobs/" + digest.replace(":", "/")


def _descriptor(type: str, digest: str, size: int) -> dict[str, Any]:
    return {"mediaType": _TYPE + type, "digest": "sha256:" + digest, "size": size}


def _as_json(document: object) -> bytes:
    return json.dumps(document, sort_keys=True).encode()


def _add_document(writer: TarWriter, type: str, document: object) -> dict[str, Any]:
    data = _as_json(document)
    descriptor = _descriptor(type, hashlib.sha256(data).hexdigest(), len(data))
    writer.add_bytes(_blob_name(descriptor["digest"]), data)
    return descriptor


def write(spec: ArchiveSpec, sink: Write, scratch: str, meter: Meter) -> Container[str]:
    """Write an ordinary image of one layer, with the cache at its top level.

    Returns the names in that layer.
    """
    path, plain, packed = os.path.join(scratch, "layer"), Digest(), Digest()
    # Not every builder reads a layer in zstd.
    with (
        disk.creating(path) as file,
        streams.compressing(streams.watch_writes(file.write, packed.add), "gzip") as compressed,
    ):
        watched = streams.watch_writes(streams.watch_writes(compressed, plain.add), meter.add)
        inner = TarWriter(watched, is_open_to_all=spec.is_open_to_all)
        inner.add_all(spec)
        inner.close()
    outer = TarWriter(sink)
    outer.add_comment(archive.mark_of(spec))
    outer.add_bytes(LAYOUT, _as_json({"imageLayoutVersion": "1.0.0"}))
    layer = _descriptor("layer.v1.tar+gzip", packed.hex, packed.size)
    outer.add_file(_blob_name(layer["digest"]), packed.size, files.chunks(path))
    _add_description(outer, layer, _configuration(spec.root, plain.hex))
    outer.close()
    return inner.names


def _configuration(root: str, layer_digest: str) -> dict[str, object]:
    machine = platform.machine().lower()
    return {
        "architecture": _ARCHITECTURES.get(machine, machine),
        "os": "linux",
        "created": _CREATED,
        "config": {"Labels": {_ROOT_LABEL: paths.portable(root)}},
        "rootfs": {"type": "layers", "diff_ids": ["sha256:" + layer_digest]},
        "history": [{"created": _CREATED, "created_by": "cachedoctor migrate"}],
    }


def _add_description(writer: TarWriter, layer: dict[str, Any], configuration: object) -> None:
    config = _add_document(writer, "config.v1+json", configuration)
    manifest = {"schemaVersion": 2, "mediaType": _TYPE + "manifest.v1+json"}
    image = _add_document(
        writer, "manifest.v1+json", {**manifest, "config": config, "layers": [layer]}
    )
    image["annotations"] = {"org.opencontainers.image.ref.name": "latest"}
    writer.add_bytes(_INDEX, _as_json({"schemaVersion": 2, "manifests": [image]}))
    # `docker load` and crane read this in place of the index.
    names = {"Config": _blob_name(config["digest"]), "Layers": [_blob_name(layer["digest"])]}
    writer.add_bytes(DOCKER_MANIFEST, _as_json([{**names, "RepoTags": []}]))


def is_image(folder: str) -> bool:
    if os.path.isfile(os.path.join(folder, LAYOUT)):
        return True
    try:
        (first, *_) = files.parse_json(files.read(os.path.join(folder, DOCKER_MANIFEST), 1 << 20))
        return isinstance(first, dict) and "Layers" in first
    except (OSError, ValueError, TypeError):
        return False


class _Layer(NamedTuple):
    path: str
    content_digest: str | None = None
    """What it must hash to once it is decompressed, where its file has not been checked."""


class _Image:
    """An image in a folder. Its methods raise one of several errors for malformed documents."""

    def __init__(self, folder: str, links: Mapping[str, str]) -> None:
        self._folder = folder
        self._links = links

    def _resolve(self, name: str) -> str:
        # Before Docker 25, `docker save` writes a layer that comes again as a link.
        if target := self._links.get(name):
            name = posixpath.normpath(posixpath.join(posixpath.dirname(name), target))
        return os.path.join(self._folder, *safe_member_name(name).split("/"))

    def _path(self, name: str) -> str:
        path = self._resolve(name)
        if not os.path.isfile(path):
            raise InvalidArchiveError(f"is cut short: {name[:200]} is missing")
        return path

    def _document(self, path: str) -> Any:
        return archive.parse_document(files.read(path, files.MAX_JSON), os.path.basename(path))

    def _verified_path(self, descriptor: dict[str, Any]) -> str:
        name = _blob_name(descriptor["digest"])
        digest = Digest(name.split("/")[1])
        for chunk in files.chunks(self._path(name)):
            digest.add(chunk)
        if not name.endswith(digest.hex):
            raise InvalidArchiveError(f"has been altered: {name} does not match its hash")
        return self._path(name)

    def _manifests(self, document: dict[str, Any], depth: int = 0) -> Iterator[dict[str, Any]]:
        if "manifests" not in document:
            yield document
            return
        # A build's attestations are listed as images of an unknown platform.
        listed = (d for d in document["manifests"] if d.get("platform", {}).get("os") != "unknown")
        distinct = list({descriptor["digest"]: descriptor for descriptor in listed}.values())
        # A copy of one platform's image keeps the index that lists them all.
        present = [d for d in distinct if os.path.isfile(self._resolve(_blob_name(d["digest"])))]
        if not distinct or len(distinct) > _MAX_PARTS or depth == _MAX_NESTING:
            raise _image_count_error(len(distinct))
        documents = [self._document(self._verified_path(d)) for d in present or distinct]
        images = [manifest for manifest in documents if not _is_attachment(manifest)] or documents
        if len(images) != 1:
            raise _image_count_error(len(images))
        yield from self._manifests(images[0], depth + 1)

    def parts(self) -> tuple[Any, list[_Layer]]:
        """Return the configuration, and the layers from the lowest."""
        if os.path.isfile(os.path.join(self._folder, LAYOUT)):
            (manifest,) = self._manifests(self._document(self._path(_INDEX)))
            descriptors = _check_layer_count(manifest["layers"])
            layers = [_Layer(self._verified_path(descriptor)) for descriptor in descriptors]
            return self._document(self._verified_path(manifest["config"])), layers
        listed = self._document(self._path(DOCKER_MANIFEST))
        if len(listed) != 1:
            raise _image_count_error(len(listed))
        config = self._document(self._path(listed[0]["Config"]))
        pairs = zip(
            _check_layer_count(listed[0]["Layers"]), config["rootfs"]["diff_ids"], strict=True
        )
        return config, [_Layer(self._path(name), str(digest)) for name, digest in pairs]


def _is_attachment(manifest: dict[str, Any]) -> bool:
    """Tell whether a manifest is of an attachment to an image, such as a signature or an SBOM."""
    has_no_tar = any(
        "tar" not in layer.get("mediaType", "tar") for layer in manifest.get("layers", ())
    )
    return has_no_tar or "subject" in manifest or "artifactType" in manifest


def _check_layer_count(layers: list[Any]) -> list[Any]:
    if len(layers) > _MAX_PARTS:
        raise InvalidArchiveError(f"has more than {_MAX_PARTS} layers")
    return layers


def _image_count_error(count: int) -> InvalidArchiveError:
    return InvalidArchiveError(f"holds {count} images (copy one of them out with skopeo)")


def unpack(folder: str, links: Mapping[str, str], unpacker: Unpacker, meter: Meter) -> str | None:
    """Unpack the layers of the image in `folder`. Returns the root that it was written for."""
    try:
        config, layers = _Image(folder, links).parts()
        labels = (config.get("config") or {}).get("Labels") or {}
        root = archive.checked_root(labels.get(_ROOT_LABEL))
    except InvalidArchiveError:
        raise
    except (LookupError, TypeError, AttributeError, ValueError):
        raise InvalidArchiveError("is damaged: its manifest cannot be read") from None
    for layer in layers:
        _unpack_layer(layer, unpacker, meter)
    # An image that is built on ours has the label too, and may keep its cache anywhere.
    return root if len(layers) == 1 else None


def _unpack_layer(layer: _Layer, unpacker: Unpacker, meter: Meter) -> None:
    algorithm = "sha512" if (layer.content_digest or "").startswith("sha512:") else "sha256"
    digest = Digest(algorithm)
    unpacker.begin(counts_afresh=False)
    with files.opened(layer.path) as file:
        read = streams.decompressed(streams.watch_reads(file.read, meter.add))
        archive.unpack_tar(streams.watch_reads(read, digest.add), unpacker)
    if layer.content_digest not in (None, f"{algorithm}:{digest.hex}"):
        raise InvalidArchiveError("has been altered: a layer does not match its hash")
    _apply_whiteouts(unpacker)


def _apply_whiteouts(unpacker: Unpacker) -> None:
    """Remove what the last layer hides.

    A layer removes a file or a folder of the layers below with a file that is named after it.
    """
    own, hidden = set(unpacker.written), set()
    for name in own:
        folder, slash, last = name.rpartition("/")
        if last.startswith(_WHITEOUT):
            unpacker.remove(name)
            hidden.add(folder if last == _OPAQUE else folder + slash + last[len(_WHITEOUT) :])
    if not hidden:
        return
    for name in {*unpacker.names, *unpacker.skipped} - own:
        parts = name.split("/")
        if any("/".join(parts[:count]) in hidden for count in range(len(parts) + 1)):
            unpacker.remove(name)
