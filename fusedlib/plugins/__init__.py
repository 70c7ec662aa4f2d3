"""The switches that put the fusions into a model that something else runs."""
