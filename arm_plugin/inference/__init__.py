"""A model with its preprocessing, its classes and typed results."""
