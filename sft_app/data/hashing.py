"""The hash in cache keys and in a run's identity. Stored runs depend on it, so it cannot change."""

import hashlib
import json
from typing import Any


def digest(*values: Any) -> str:
    """A short fingerprint of values that JSON can hold."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:32]
