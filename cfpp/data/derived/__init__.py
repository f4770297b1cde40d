"""Finding the columns of a table that were computed from other columns.

Strengths of evidence are in nats: a pattern with evidence `e` would arise by chance about once in
`exp(e)` tables. Every test asks for an exact pattern, up to rounding, so that a column that is
merely correlated with another never passes. What is found here may lead to a refusal. What is not
found licenses nothing.
"""
