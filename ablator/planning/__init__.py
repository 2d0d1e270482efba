"""Expand a grid file into cells and task specs, and freeze their inputs."""
