"""Finds and opens images, and makes shifted views of them."""
