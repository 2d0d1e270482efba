"""Load, hash, freeze and validate users' classes."""
