"""Stateless tensor functions. All that run in a forward pass compile under TorchScript."""
