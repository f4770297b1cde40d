"""Worlds: labelled answers, interventions and averages over units."""
