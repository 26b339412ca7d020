"""Where a Zarr store keeps its keys, whichever way the store was spelled."""

import os
import re
import sys
from collections.abc import Hashable
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

import zarr.storage as stores

FILES, ICECHUNK = "files", "icechunk"
_BUCKET_SERVICES = {
    **dict.fromkeys(("s3", "s3a"), "s3"),
    **dict.fromkeys(("gs", "gcs"), "gs"),
    **dict.fromkeys(("az", "abfs", "abfss", "adl", "azure"), "az"),
}
_OBSTORE_SERVICES = {"S3Store": "s3", "GCSStore": "gs", "AzureStore": "az"}
_CACHES = re.compile(r"^((simplecache|filecache|blockcache)::)+")
_CACHING_SYSTEMS = {"CachingFileSystem", "SimpleCacheFileSystem", "WholeFileCacheFileSystem"}


class Place(NamedTuple):
    """A path within a realm: the local files, an object store, a server or an object in memory."""

    realm: Hashable
    parts: tuple[str, ...]
    is_remote: bool = False


def places_of(store: Any, path: str, *, likeliest: bool = False) -> list[Place] | None:
    """All that `path` in a store, or in what zarr takes for one, can mean. None if unknown.

    With `likeliest`, a subclass of a store is taken to keep its keys where its base class does.
    """
    if isinstance(store, stores.StorePath):
        return places_of(store.store, f"{store.path}/{path}", likeliest=likeliest)
    if isinstance(store, str | os.PathLike):
        return _of_url(str(store), path)
    if type(store) is dict:
        return [Place(id(store), _split(path))]
    if type(store).__name__ == "FSMap":
        return _of_file_system(store.fs, store.root, path)
    if type(store).__name__ == "IcechunkStore":
        # A session doesn't name its repository, and a virtual chunk may lie in any other store.
        # The snapshot that a read-only session sees is never the array that is written.
        session = store.session
        is_unknown = session.read_only if likeliest else session.config.virtual_chunk_containers
        return None if is_unknown else [Place(ICECHUNK, _split(path))]
    if not likeliest and vars(stores).get(type(store).__name__) is not type(store):
        path = ""  # a subclass may rename keys, so the array may be anywhere in its store
    if isinstance(store, stores.WrapperStore):
        return places_of(store._store, path, likeliest=likeliest)
    if isinstance(store, stores.MemoryStore):
        return places_of(store._store_dict, f"{getattr(store, 'path', '')}/{path}")
    if isinstance(store, stores.LocalStore):
        return _of_files(store.root, path)
    if isinstance(store, stores.ZipStore):
        return _of_files(store.path, path)
    if isinstance(store, stores.FsspecStore):
        return _of_file_system(store.fs, store.path, path)
    if isinstance(store, stores.ObjectStore):
        return _of_obstore(store.store, path)
    return None


def _split(path: str) -> tuple[str, ...]:
    return tuple(part for part in path.replace("\\", "/").split("/") if part not in ("", "."))


def _of_files(root: str | os.PathLike[str], path: str) -> list[Place]:
    directory = Path(root, *_split(path))
    # Format 3 keeps the chunks under `c`, which may be a link of its own.
    return [Place(FILES, each.resolve().parts) for each in (directory, directory / "c")]


def _of_url(url: str, path: str) -> list[Place] | None:
    url = _CACHES.sub("", url)
    if "::" in url:
        return None
    protocol, separator, rest = url.partition("://")
    if not separator:
        return _of_files(url, path)
    protocol = protocol.lower()
    if protocol in ("file", "local"):
        # fsspec expands `~` and obstore decodes `%20`.
        roots = {os.path.expanduser(rest), unquote(rest.removeprefix("localhost"))}
        return [place for root in roots for place in _of_files(root, path)]
    if protocol == "memory" and not hasattr(stores, "ManagedMemoryStore"):
        return [Place("memory", _split(f"{rest}/{path}"))]
    host, *key = _split(f"{rest}/{path}") or ("",)
    if service := _BUCKET_SERVICES.get(protocol):
        return [Place(service, (host.partition("@")[0], *key), is_remote=True)]
    if protocol in ("http", "https"):
        return [Place(("http", host), tuple(map(unquote, key)), is_remote=True)]
    return None


def _of_file_system(system: Any, root: str, path: str) -> list[Place] | None:
    system = getattr(system, "sync_fs", system)
    name = type(system).__name__
    if name == "DirFileSystem":
        return _of_file_system(system.fs, f"{system.path}/{root}", path)
    if name in _CACHING_SYSTEMS:
        return _of_file_system(system.fs, root, path)
    protocol = system.protocol if isinstance(system.protocol, str) else system.protocol[0]
    return _of_url(root if "://" in root else f"{protocol}://{root}", path)


def _of_obstore(store: Any, path: str) -> list[Place] | None:
    name = type(store).__name__
    if name == "LocalStore":
        return _of_files(store.prefix or "/", path)
    if name == "HTTPStore":
        return _of_url(store.url, path)
    if isinstance(store, sys.modules["obstore.store"].MemoryStore):
        return [Place(id(store), _split(path))]
    service, config = _OBSTORE_SERVICES.get(name), getattr(store, "config", {})
    if service and (bucket := config.get("bucket") or config.get("container_name")):
        return _of_url(f"{service}://{bucket}/{store.prefix or ''}", path)
    return None
