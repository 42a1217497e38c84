"""The modules that are added to a host model. They know no host."""
