"""The cards of the probes that a command has saved."""

from pathlib import Path

from probekit.core.files import write_bytes
from probekit.probes.saved import load_probe
from probekit.probes.storage import CARD, DESCRIPTION
from probekit.reports.summary import Results, finding_lines
from probekit.store.results import LIVE_PROBE, STACKED_PROBE
from probekit.store.summary import store_facts

_NOT_MEASURED = "The study's figures are those of a better probe, which cannot run live. They do not hold for this one."


def write_cards(results: Results, folders: list[Path]) -> None:
    """A card that is already of this probe and study stays, with any changes that the user has made."""
    for folder in (each for each in folders if (each / DESCRIPTION).is_file()):
        probe, study = load_probe(folder), f"study: {results.get('inputs', '')}"
        if probe.fingerprint in probe.card and study in probe.card:
            continue
        stores = results.get("stores", {}).items()
        data = "\n".join(f"traces in {name}: {dict(store_facts(each))['traces']}" for name, each in stores)
        table = results.to_pandas("stacked" if folder.name == STACKED_PROBE else None).dropna(subset="value")
        figures = table.to_string(index=False, na_rep="", float_format="{:.3f}".format)
        finding = "\n".join(finding_lines(results)[:-1])  # the advice is for whoever ran the study
        found = [f"The study's finding:\n{finding}", f"This probe's figures, with 95% intervals:\n{figures}"]
        parts = [data, *([_NOT_MEASURED] if folder.name == LIVE_PROBE else found), study]
        write_bytes(folder / CARD, probe.new_card("\n\n".join(filter(None, parts))).encode())
