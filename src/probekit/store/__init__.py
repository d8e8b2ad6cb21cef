"""The Zarr store of signals. `docs/formats.md` describes its layout."""
