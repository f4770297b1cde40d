"""Approximating a log density by stochastic variational inference."""
