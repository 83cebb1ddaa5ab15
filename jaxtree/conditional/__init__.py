"""Conditional inference trees."""
