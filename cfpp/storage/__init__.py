"""Fits in files. `docs/saving.md` describes the format."""
