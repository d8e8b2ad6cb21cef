"""The parts of docs/study.md that no command does. `make study` runs them."""
