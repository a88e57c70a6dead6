"""Hashes values into cache keys."""

import hashlib
import json


def hash_values(*values: object) -> str:
    """Return the hexadecimal SHA-256 digest of `values` as JSON. Stored keys depend on this exact serialization."""
    serialized_values = json.dumps(values, sort_keys=True)
    return hashlib.sha256(serialized_values.encode()).hexdigest()
