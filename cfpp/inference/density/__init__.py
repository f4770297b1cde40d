"""The log density of the evidence, with every unknown that can be summed or solved done so."""
