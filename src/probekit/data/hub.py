"""Data sets on the Hugging Face Hub, and folders laid out like them."""

import re
from collections.abc import Iterator
from pathlib import Path

from probekit.core.errors import ProbekitError, missing_extra
from probekit.data.adapters.named_sets import NAMED
from probekit.data.records import Record
from probekit.data.text import json_cells

_SPLIT = re.compile(r"(train|test|validation|valid|val|dev|eval)(\+\w+)*")


def is_laid_out_for_the_hub(folder: Path) -> bool:
    """With a card, or with splits in its names, which must not be read as the shards of one set."""
    names = (str(path.relative_to(folder)).lower() for path in folder.rglob("*"))
    return any(name == "readme.md" or any(map(_SPLIT.fullmatch, re.split("[^a-z]", name))) for name in names)


def hub_records(source: str) -> Iterator[Record]:
    """The records of `name[:split]` or `owner/name[:config][:split]`."""
    name, *parts = source.split(":")
    if len(parts) > (1 if name.lower() in NAMED else 2):
        raise ProbekitError(f"{source} has too many parts. Write name:split, or owner/name:config:split.")
    if name.lower() in NAMED:
        repository, configs, split = NAMED[name.lower()]
        for config in configs:
            yield from _load(source, repository, config, "".join(parts) or split)
        return
    if len(parts) == 1 and _SPLIT.fullmatch(parts[0]):
        parts.insert(0, "")
    config, split = [*parts, "", ""][:2]
    yield from _load(source, str(Path(name).expanduser()) if name[0] == "~" else name, config or None, split)


def _load(source: str, repository: str, config: str | None, split: str) -> Iterator[Record]:
    try:
        import datasets
    except ImportError:
        raise missing_extra(f"Loading {source}", "hub") from None
    try:
        table = datasets.load_dataset(repository, config, split=split or None)
    except Exception as error:  # the library has no common class for network, access and format errors
        raise ProbekitError(
            f"Could not load the data set {source} ({' '.join(str(error).split()):.300}). Check its name, "
            "configuration and split, and the connection; or give the path of a file."
        ) from None
    if isinstance(table, dict):
        if "test" not in table and len(table) != 1:
            raise ProbekitError(f"{source} has the splits {', '.join(table)}. Add one, as in {source}:train.")
        table = table["test"] if "test" in table else next(iter(table.values()))
    features = getattr(table, "features", None) or {}
    classes = {name: kind.names for name, kind in features.items() if isinstance(kind, datasets.ClassLabel)}
    for number, record in enumerate(table, 1):
        named = {name: names[record[name]] for name, names in classes.items() if record[name] not in (None, -1)}
        yield Record(f"{source}, row {number}", json_cells(record | named))
