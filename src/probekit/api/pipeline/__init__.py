"""The jobs that join several packages: `probe`, which adds the analyses to a study, and `run`."""
