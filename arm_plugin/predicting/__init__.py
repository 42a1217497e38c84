"""`arm-plugin predict`: answers for many images, as text, tables and drawings."""
