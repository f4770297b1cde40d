"""The likelihood of a long table in which rows read unknowns of earlier rows."""
