"""The sentences, tables and figures of a study of probes, whatever its target."""
