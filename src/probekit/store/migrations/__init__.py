"""All that probekit knows of what earlier releases stored. Other code reads and writes today's form only.

Each format has a file here, with a function that takes a stored record to today's form. Its reader calls that once.
"""
