"""Running a model: once, for many draws at a time, and apart from the user's global state."""
