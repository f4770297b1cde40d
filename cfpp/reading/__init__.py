"""Learning a model's structure by running it, and binding a table to its variables."""
