"""Why an outcome came about: Shapley shares, and actual causes."""
