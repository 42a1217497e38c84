"""A back end for each source of models. Each returns a `Predictor`."""
