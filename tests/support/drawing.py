"""What to patch, and with what, so that a report takes its points as they are and runs neither t-SNE nor UMAP."""

NO_UMAP = "probekit.reports.plots.embed", lambda points, _: dict.fromkeys(["t-SNE", "UMAP"], points[:, :2])
