"""Sampling each unit's continuous unknowns, given draws of what is shared."""
