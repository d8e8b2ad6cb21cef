"""Short hashes. Stored ids and seeds come from them, so they must never change."""

import hashlib


def digest(*parts: object) -> str:
    return hashlib.sha256("\0".join(map(str, parts)).encode(errors="surrogatepass")).hexdigest()[:16]
