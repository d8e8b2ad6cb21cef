"""A probe's card: the README.md that says what it is of, what it was trained on, and how well it did."""

import json
from collections.abc import Mapping, Sequence
from textwrap import indent
from typing import Any

from probekit.core import VERSION

_NO_FIGURES = "None were recorded for this probe as it is now."


def probe_card(
    facts: Mapping[str, object], recipe: Mapping[str, Any], sampling: Sequence[Mapping[str, Any]], study: str = ""
) -> str:
    """`study` is the summary of the one that made it. Whatever a user wrote is indented, and so is shown as text."""
    front = {"library_name": "probekit", "tags": ["probe", "interpretability"]}
    front |= {"base_model": recipe["model"]} if recipe.get("revision") else {}
    model = {name: recipe[name] for name in ("revision", "dtype", "weights") if recipe.get(name)}
    settings = ({name: repr(value) for name, value in each.items() if value is not None} for each in sampling)
    sections = {
        "What it is": _listed({**facts, **model}),
        "How its training traces were made": "\n\n".join(filter(None, map(_listed, settings))) or "Not recorded.",
        "Data and figures, from the study that made it": study or _NO_FIGURES,
    }
    lines = ["---", *(f"{name}: {json.dumps(value)}" for name, value in front.items()), "---", "", "# A probe", ""]
    lines += [
        f"Made with probekit {VERSION}. Give its folder or its URL to `--probe`, `probekit.load_probe` or",
        "`probekit.Scorer`. Its figures hold for this model and prompt, on data like that of its study.",
    ]
    for title, text in sections.items():
        lines += ["", f"## {title}", "", indent(text, "    ")]
    return "\n".join(lines) + "\n"


def _listed(facts: Mapping[str, object]) -> str:
    return "\n".join(f"{name}: {value}" for name, value in facts.items())
