"""Worlds of a long table, in which each unit has a history that is made a period at a time."""
