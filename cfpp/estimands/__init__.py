"""Causal questions, as functions of worlds."""
