"""Checks that `make lint` and CI run."""
