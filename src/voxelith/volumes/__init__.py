"""Image files, their preparation and their previews."""
