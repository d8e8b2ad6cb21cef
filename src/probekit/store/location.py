"""Where a store lives: in a folder, or at an fsspec URL. Either way, a file appears whole or not at all."""

import os
import shutil
from contextlib import suppress
from os import PathLike
from pathlib import Path

import zarr
from upath import UPath

from probekit.core.errors import ProbekitError, missing_extra
from probekit.core.files import create, write_bytes

Location = Path | UPath


def locate(address: str | PathLike[str] | UPath) -> Location:
    options = getattr(address, "storage_options", {})
    address = os.fspath(address) if isinstance(address, PathLike) else str(address)
    if "://" not in address:
        return Path(address).expanduser()
    try:
        # Other jobs add to a store, so a remembered listing would be stale.
        remote = UPath(address, **{**options, "use_listings_cache": False})
        return Path(remote.path) if remote.protocol in ("file", "local") else _reachable(remote)
    except ImportError as error:
        if address.startswith("s3"):
            raise missing_extra("A store on S3", "s3") from None
        raise ProbekitError(f"fsspec cannot open {address} yet: {error}.") from None
    except ValueError as error:
        raise ProbekitError(f"{address} is not a URL that fsspec can open ({error}). Check how it begins.") from None


def _reachable(remote: UPath) -> UPath:
    files = remote.fs
    try:
        files.info(remote.path)
    except FileNotFoundError:
        _require_bucket(remote)
    except Exception as error:  # each file system has errors of its own for credentials and connections
        raise ProbekitError(f"Cannot reach {remote}: {error}. Check the URL, the endpoint and your keys.") from None
    return remote


def _require_bucket(remote: UPath) -> None:
    try:
        with suppress(PermissionError):  # a key may be good for one prefix only
            if remote.drive:
                remote.fs.info(remote.drive)
    except FileNotFoundError:
        raise ProbekitError(f"There is no bucket {remote.drive}. Check the URL, or make the bucket first.") from None


def put(path: Location, content: bytes | memoryview) -> None:
    if isinstance(path, Path):
        write_bytes(path, content)
    else:
        _upload(path, content, "overwrite")


def put_new(path: Location, content: bytes) -> bool:
    """Write unless the file exists. Of several jobs that try at once, one succeeds."""
    if isinstance(path, Path):
        return create(path, content)
    try:
        _upload(path, content, "create")
    except OSError:
        if path.exists():
            return False
        raise
    return True


def _upload(path: UPath, content: bytes | memoryview, mode: str) -> None:
    if not path.fs.async_impl:  # the others are object stores, which have no folders to make
        path.fs.makedirs(path.parent.path, exist_ok=True)
    path.fs.pipe_file(path.path, bytes(content), mode=mode)


def names_in(folder: Location) -> list[str]:
    """Sorted, and without the hidden files that a killed write leaves."""
    try:
        return sorted(path.name for path in folder.iterdir() if not path.name.endswith(".partial"))
    except (FileNotFoundError, NotADirectoryError):
        return []


def open_array(folder: Location) -> zarr.Array:
    options = None if isinstance(folder, Path) else dict(folder.storage_options)
    return zarr.open_array(str(folder), mode="r", zarr_format=3, storage_options=options)


def remove(folder: Location) -> None:
    if isinstance(folder, Path):
        shutil.rmtree(folder, ignore_errors=True)
    elif folder.exists():
        folder.fs.rm(folder.path, recursive=True)
