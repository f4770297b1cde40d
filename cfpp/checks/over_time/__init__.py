"""Checks of a fit to a long table, and the audit of a plan."""
