"""Causal graphs and what they imply. Nothing here knows about models or data."""
