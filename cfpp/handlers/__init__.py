"""Pyro effect handlers."""
