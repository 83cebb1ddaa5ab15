"""Fitted trees: prediction, pruning, rules and text."""
