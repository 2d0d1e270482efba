"""Typed records, task ids, stored formats, labels and cost estimates. This package does no I/O."""
