"""Worlds of new units."""

from dataclasses import replace

from cfpp.program.facts import Facts
from cfpp.program.staleness import check_reached
from cfpp.worlds.world import World


def simulated(facts: Facts) -> World:
    """A world in which every site but the shared draws is made from fresh noise."""
    variables = facts.program.variables
    drawn = [k for k, v in variables.items() if v.kind == "sample" and k not in facts.shared]
    check_reached(facts.program, facts.program.descendants(drawn))
    return World(replace(facts, simulated=True))
