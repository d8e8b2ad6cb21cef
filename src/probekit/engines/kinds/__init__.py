"""The kinds of engine. A new one is a file here, and a line in `ENGINES` of `engines/options.py`."""
