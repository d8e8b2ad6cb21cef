"""The tables that say which traces a store has, in which order and with which labels.

Each change adds a numbered group under `labels/`. It lists one source's traces, and names the tables that are current
from then on. A job lists its traces before it writes any value, and only one job can take a number. So jobs need no
lock to agree on which text an id stands for, and on the settings that the root's recipe leaves open.
"""

from collections.abc import Iterable, Mapping
from itertools import starmap
from typing import Any, Literal

from probekit.core.cache import cache_key
from probekit.store.groups import LABELS, Groups, commit, discard, upgrade
from probekit.store.layout import SPAN_RULES, Feature, refuse_differences
from probekit.store.listing import LOST, LabelRow, Listing, is_ungraded_copy, replaced_by
from probekit.store.location import Location
from probekit.store.migrations.stores import upgraded_tables

Role = Literal["source", "only source", "repair"]


class LabelTable:
    def __init__(self, root: Location) -> None:
        self._root = root
        self._read()

    def revised(self, new: Listing, role: Role = "source") -> dict[str, Listing]:
        """The current listings, by table, once `new` is among them. It takes the place of the first that it replaces.

        A `repair` of a damaged store may be some of another source's traces, and then changes no listing.
        """
        name = f"{self._next:06}"
        if role == "only source":
            return {name: new}
        for old in self._listings.values():
            is_subset = new.rows.keys() < old.rows.keys() and not new.source.keys() & old.source.keys()
            if is_ungraded_copy(new, old) or (role == "repair" and is_subset and old.source):
                return self._listings
        replaced = replaced_by(new, self._listings, self._root)
        names = dict.fromkeys([*(name if each in replaced else each for each in self._listings), name])
        return {each: self._listings.get(each, new) for each in names}

    def update(
        self,
        labels: Mapping[str, LabelRow],
        sampling: Iterable[dict[str, Any]],
        settings: Mapping[str, Any],
        standard: Iterable[Feature] = (),
        source: Mapping[str, str] | None = None,
        role: Role = "source",
        too_long: int = 0,
    ) -> None:
        """Record what has changed, and then drop any damaged table whose traces have all been listed again.

        `standard` is what new traces are to get, so that a job which is resumed halfway still knows it.
        """
        new = Listing(dict(labels), list(sampling), dict(source or {}), too_long)
        while True:
            refuse_differences(self._root, self.settings, settings)
            listings = self.revised(new, role)
            same = _key(listings) == _key(self._listings)
            known = settings.keys() <= self.settings.keys()
            known = known and all(settings.get(rule) in (None, self.settings.get(rule)) for rule in SPAN_RULES)
            if (same and known and not self.damaged) or self._commit(listings, settings, standard):
                break
            self._read()
        if self.damaged:
            self._read()
            needed = {self._latest[trace] for trace, row in self.by_id.items() if row is LOST}
            for name in self.damaged.keys() - needed:
                discard(self._root, f"{LABELS}/{name}")

    def _commit(self, listings: dict[str, Listing], settings: Mapping[str, Any], standard: Iterable[Feature]) -> bool:
        name = f"{self._next:06}"
        own = listings.get(name, Listing({}))
        left_out = self.ever_listed.difference(*(listing.rows for listing in listings.values()))
        receipt = {"id": list(own.rows), "source": own.source, "current": list(listings), "left_out": sorted(left_out)}
        columns = {field: [row[i] for row in own.rows.values()] for i, field in enumerate(LabelRow._fields)}
        table: dict[str, Any] = receipt | columns | {"sampling": own.sampling, "too_long": own.too_long}
        table |= {"settings": {**self.settings, **settings}, "standard": sorted(standard)}
        upgrade(self._root)
        return commit(self._root, LABELS, name, table, receipt)

    def _read(self) -> None:
        groups = Groups(self._root, LABELS)
        self.damaged = groups.damaged
        self._next = max((int(name) for name in (*groups.sound, *groups.damaged) if name.isdigit()), default=-1) + 1
        tables = upgraded_tables(
            {name: table | {"rows": _rows(table)} for name, table in groups.sound.items()}
            | {name: lost | {"rows": dict.fromkeys(lost["id"], LOST)} for name, lost in groups.receipts.items()}
        )
        self.settings: dict[str, Any] = {}
        self.standard: set[Feature] = set()
        self.ever_listed: set[str] = set()
        self._latest: dict[str, str] = {}  # by id: the last table that has it
        for name, table in tables.items():
            self.settings |= table["settings"]
            self.standard.update(map(Feature._make, table["standard"]))
            self.ever_listed.update(table["id"], table["left_out"])
            self._latest |= dict.fromkeys(table["id"], name)
        current = tables[max(tables)]["current"] if tables else []
        self._listings = {
            name: Listing(table["rows"], table["sampling"], table["source"], table.get("too_long", 0))
            for name in current
            if (table := tables.get(name, {}))
        }
        listings = self._listings.values()
        self.by_id = {trace: row for listing in listings for trace, row in listing.rows.items()}
        self.too_long = sum(listing.too_long for listing in listings)
        self.sampling = _distinct(settings for listing in listings for settings in listing.sampling)


def _rows(table: Mapping[str, Any]) -> dict[str, LabelRow]:
    cells = zip(*(table[field] for field in LabelRow._fields if field in table), strict=True)
    return dict(zip(table["id"], starmap(LabelRow, cells), strict=True))


def _key(listings: Mapping[str, Listing]) -> str:
    return cache_key(listings=[(listing, list(listing.rows)) for listing in listings.values()])


def _distinct(records: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
    return list({cache_key(record=record): record for record in records}.values())
