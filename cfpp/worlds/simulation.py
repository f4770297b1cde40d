"""Worlds of new units."""

from dataclasses import replace

from cfpp.worlds.abduction import Abduction
from cfpp.worlds.soundness.factual_reads import check_reached
from cfpp.worlds.world import World


def simulated(abduction: Abduction) -> World:
    """A world in which every site but the shared draws is made from fresh noise."""
    variables = abduction.program.variables
    drawn = [k for k, v in variables.items() if v.kind == "sample" and k not in abduction.shared]
    check_reached(abduction.program, abduction.program.descendants(drawn))
    return World(replace(abduction, simulated=True))
