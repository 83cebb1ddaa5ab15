"""Testing a tree on rows that took no part in growing it."""
