"""Weight files: reading, writing, their layouts, and whether they fit a model."""
