"""Where a probe's files are: in a folder, at an fsspec URL, on the Hugging Face Hub, or inside probekit."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from os import PathLike
from pathlib import Path, PurePosixPath
from typing import Any

from upath import UPath

from probekit.core.errors import ProbekitError
from probekit.store.location import Location, locate, names_in, put

TENSORS, DESCRIPTION, CARD = "probe.safetensors", "probe.json", "README.md"
SHIPPED = Path(__file__).with_name("shipped")  # a folder for each probe that its name alone loads
_ON_THE_HUB = re.compile(r"hf://([\w.-]+/[\w.-]+)(?:@([^/]+))?((?:/\w[\w.-]*)*)/?")

Place = str | PathLike | UPath


def probe_folder(place: Place) -> Location:
    """One on the Hub is fetched into the Hub's cache, where it is found again without a connection."""
    folder, shipped = _download(str(place)) if str(place).startswith("hf://") else locate(place), names_in(SHIPPED)
    if (folder / DESCRIPTION).is_file():
        return folder
    if str(place) in shipped:
        return SHIPPED / str(place)
    names = f", or one that comes with probekit: {', '.join(shipped)}" if shipped else ""
    raise ProbekitError(f"{folder} holds no probe. Give the `probe` folder inside a run's output{names}.")


def write_files(place: Place, files: Mapping[str, bytes], public: bool = False) -> None:
    """They take the place of another probe's, and of nobody else's."""
    if not str(place).startswith("hf://"):
        folder = locate(place)
        _require_free(place, folder.is_file() or (folder / CARD).exists(), (folder / DESCRIPTION).exists())
        for name, content in files.items():
            put(folder / name, content)
        return
    from huggingface_hub import CommitOperationAdd

    with _hub(str(place)) as (api, repository, revision, inside):
        api.create_repo(repository, private=not public, exist_ok=True)
        held = (api.file_exists(repository, str(inside / name), revision=revision) for name in (CARD, DESCRIPTION))
        _require_free(place, *held)
        added = [CommitOperationAdd(str(inside / name), content) for name, content in files.items()]
        api.create_commit(repository, added, commit_message="Save a probe", revision=revision)


def _require_free(place: Place, is_taken: bool, has_probe: bool) -> None:
    if is_taken and not has_probe:
        raise ProbekitError(f"{place} is a file, or has a {CARD} that is no probe's. Save it in a folder of its own.")


def _download(address: str) -> Path:
    from huggingface_hub.errors import EntryNotFoundError

    with _hub(address) as (api, repository, revision, inside):
        first = Path(api.hf_hub_download(repository, str(inside / DESCRIPTION), revision=revision))
        commit = first.parents[len(inside.parts)].name  # so that all the files are of one upload
        api.hf_hub_download(repository, str(inside / TENSORS), revision=commit)
        with suppress(EntryNotFoundError):
            api.hf_hub_download(repository, str(inside / CARD), revision=commit)
    return first.parent


@contextmanager
def _hub(address: str) -> Iterator[tuple[Any, str, str | None, PurePosixPath]]:
    """The Hub's client, with the repository, the revision and the folder in it."""
    from huggingface_hub import HfApi

    if not (parts := _ON_THE_HUB.fullmatch(address)):
        raise ProbekitError(
            f"{address!r} names no repository. Write hf://OWNER/NAME, or hf://OWNER/NAME@REVISION/FOLDER."
        )
    try:
        yield HfApi(), parts[1], parts[2], PurePosixPath(parts[3].lstrip("/"))
    except ProbekitError:
        raise
    except Exception as error:  # the library has no common class for network, access and naming errors
        raise ProbekitError(
            f"The Hub failed on {address} ({' '.join(str(error).split()):.300}). Check the name and the connection. "
            "To save a probe, or to load a private one, log in with `hf auth login`."
        ) from None
