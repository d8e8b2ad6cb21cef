"""What to patch, and with what, so that a report takes its points as they are and runs neither t-SNE nor UMAP."""

from probekit.reports.registry import page_of

NO_UMAP = "probekit.reports.study.geometry.embed", lambda points, _: dict.fromkeys(["t-SNE", "UMAP"], points[:, :2])


def finding_of(results):
    return page_of(results).finding()
