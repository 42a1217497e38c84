"""Changes an existing model in place, and records how."""
