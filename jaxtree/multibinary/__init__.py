"""Trees for several binary outcomes (Zhang 1998)."""
