"""Utilities that are independent of networks and studies."""
