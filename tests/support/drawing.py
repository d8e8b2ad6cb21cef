"""What to patch, and with what, so that a report takes its points as they are and runs neither t-SNE nor UMAP."""

import re
from html import unescape
from pathlib import Path
from unittest import mock

from probekit.reports import rendering
from probekit.reports.registry import page_of

NO_UMAP = "probekit.reports.study.geometry.embed", lambda points, _: dict.fromkeys(["t-SNE", "UMAP"], points[:, :2])


def finding_of(results):
    return page_of(results).finding()


def page_text(results):
    """The words of the report, which is neither drawn nor written."""
    page, read = page_of(results, results.folder), Path.read_bytes
    with (
        mock.patch.object(rendering, "write_bytes") as write,
        mock.patch.object(Path, "read_bytes", lambda path: b"" if path.parent.name == "figures" else read(path)),
    ):
        rendering.write_page(page, {name: 1 for name, draw in page.figures().items() if draw})
    body = write.call_args.args[1].decode().partition("<body>")[2]
    return " ".join(unescape(re.sub(r"<[^>]*>", " ", body)).split())
