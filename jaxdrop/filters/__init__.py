"""Filters: the laws of the random masks."""
