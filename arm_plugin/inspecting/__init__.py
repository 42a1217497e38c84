"""Shows what a model's ARMs have learned."""
