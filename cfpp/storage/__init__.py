"""Fits in files. `docs/methods.md` describes the format."""
