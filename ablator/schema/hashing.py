"""The hash function behind task ids, data ids and cache keys."""

import hashlib
import json
from typing import Any


def compute_digest(content: Any) -> str:
    """Return 16 hex digits of the SHA-256 of JSON-serializable `content`. The order of dict keys is ignored."""
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:16]
