"""Pyro models that are built from formulas or from a graph, out of `cfpp.terms`."""
