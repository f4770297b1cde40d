"""Sampling a log density by NUTS."""
