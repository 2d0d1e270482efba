"""Rendering of a study's results as tables, figures and an HTML page."""
