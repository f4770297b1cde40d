"""Choosing how a question is planned and run: for plain units, or a period at a time."""

from collections.abc import Sequence

from cfpp.worlds.abduction import Abduction
from cfpp.worlds.intervention import Intervention
from cfpp.worlds.over_time.history_plan import HistoryPlan
from cfpp.worlds.over_time.replay import HistoryReplay
from cfpp.worlds.plan import Output, Plan
from cfpp.worlds.replay import Replay

AnyPlan = Plan | HistoryPlan


def plan_for(
    abduction: Abduction, interventions: Sequence[Intervention], outputs: Sequence[Output]
) -> AnyPlan:
    return (HistoryPlan if abduction.by_row else Plan)(abduction, interventions, outputs)


def replay_of(plan: AnyPlan, cells: int) -> Replay | HistoryReplay:
    return HistoryReplay(plan, cells) if isinstance(plan, HistoryPlan) else Replay(plan, cells)
