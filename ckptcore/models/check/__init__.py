"""Checks that names and shapes are those of the model that a config describes."""
