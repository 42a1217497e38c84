"""`arm-plugin predict`: answers for images and videos, as text, tables and drawings."""
