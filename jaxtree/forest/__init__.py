"""Conditional inference forests."""
