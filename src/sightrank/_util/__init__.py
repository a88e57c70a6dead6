"""General-purpose utilities that are independent of ranking."""
