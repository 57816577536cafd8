"""Volumes: reading and writing image files, their geometry, preparing them for a network, and previews."""
