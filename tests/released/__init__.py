"""Tests that hold probekit to what it offered and computed. They use its public interface alone.

`frozen/released` has the interface and the folders of version 0.1.0 (commit 01d3f5d). `expected.tar.xz` has what the
same seeded commands should write today. After a deliberate change of results, `record.py` makes it again.
"""
