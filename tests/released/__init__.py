"""Tests that hold probekit to what version 0.1.0 offered and computed. They use its public interface alone.

`frozen/released` has the expected data, which `record.py` took from that version (commit 01d3f5d).
"""
