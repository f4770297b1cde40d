"""For every unknown cell, the most exact way to deal with it."""

import copy
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.distributions import constraints

from cfpp.errors import DataError, ModelError, listing
from cfpp.inference.density.equations import By, Link
from cfpp.inference.density.free_cells import Quadrature, side_by_side
from cfpp.inference.density.invertibility import EquationProbe, Inverse
from cfpp.inference.density.roles import Roles, UnknownsBehind, in_cells, in_rows
from cfpp.inference.density.terms import free_shape
from cfpp.noise.families import limits
from cfpp.runtime.isolation import isolated
from cfpp.structure.evidence import Evidence
from cfpp.structure.variables import Program, Variable

_WIDE_SCOPE = 6  # unknowns behind one site, beyond which the sites between them are enumerated too
MAX_COUNT = 4096


class _Task(NamedTuple):
    """Cells of a deterministic site whose value is known, and how it may be explained."""

    y: Variable
    cells: Tensor
    by: By


class LikelihoodPlan(NamedTuple):
    """What a table's design asks of each row's likelihood. See `SampleLikelihood`."""

    integrates: bool = False  # free cells are integrated out, and not left to a sampler
    fineness: int = 0  # of the grid for that, from the coarsest
    selection: "Unknowns | None" = None  # of a unit of which nothing is known but its selection
    is_selection: bool = False  # these are the unknowns of such a unit
    quadrature: Quadrature | None = None  # if set, it takes the place of that grid


def domain(v: Variable, top: int) -> Tensor:
    """The values of one cell of a discrete site. A count is cut off at `top`."""
    if v.support is constraints.one_hot and len(v.shape) == 1:
        return torch.eye(v.shape[0], dtype=torch.float64)
    low, high = (float(end) for end in limits(v.support))
    if v.support.event_dim or low == -torch.inf:
        raise DataError(
            f"{v.name!r} is unobserved and has observed effects, but the values of a {v.family} "
            "cannot be listed to sum over them. Observe it, or write it as scalar sites."
        )
    return torch.arange(
        low, min(high, max(top, low + 1) if v.classes is None else high) + 1, dtype=torch.float64
    )


def first_top(evidence: Evidence, names: Iterable[str]) -> int:
    """Where to cut off the sum over a count at first, by the data of these variables."""
    known = (
        arrays[k] for k in names for arrays in (evidence.values, evidence.bounds) if k in arrays
    )
    largest = max((float(cells.nan_to_num(0, 0, 0).max()) for cells in known), default=10)
    return min(int(1.5 * largest) + 20, MAX_COUNT)


def is_cut_off(v: Variable, values: Tensor) -> bool:
    """Whether a `domain` stops short of the site's support."""
    return not v.support.event_dim and bool(values[-1] < limits(v.support)[1])


class Unknowns:
    """Masks over (rows, ...) that say what becomes of each hidden cell.

    - `summed`: discrete, and summed over its `domains`.
    - `links`: solved from, or confined by, a deterministic site.
    - `bounded`: inside an interval, whose probability is known.
    - `free`: continuous, and left to a sampler. Those also in `confined` are sampled as a
      standard normal quantile within their interval or cuts.
    - `tested`: the evidence on them is simply checked.

    `plan` says what else the likelihood of a row must allow for.
    """

    growth = 3.0  # of the cut-off of a count, when that is found too low

    def __init__(
        self,
        program: Program,
        evidence: Evidence,
        learn: str | None,
        shared: Mapping[str, Tensor],
        params: Mapping[str, Tensor],
        tops: Mapping[str, int] | None = None,
        plan: LikelihoodPlan | None = None,
    ) -> None:
        self.program, self.evidence, self.plan = program, evidence, plan or LikelihoodPlan()
        self.roles = Roles(program, evidence, learn, factors=not self.plan.is_selection)
        self._classify(shared, params, tops or {})

    def _classify(
        self, shared: Mapping[str, Tensor], params: Mapping[str, Tensor], tops: Mapping[str, int]
    ) -> None:
        """Fill in the masks, probing the model at `shared`, and cutting counts off at `tops`."""
        roles = self.roles
        self.summed: dict[str, Tensor] = {}
        self.domains: dict[str, Tensor] = {}
        self.tops: dict[str, int] = {}  # for the counts whose domain is cut off
        self.links: list[Link] = []
        self.bounded: dict[str, Tensor] = {}
        self.free: dict[str, Tensor] = {}
        self.confined: dict[str, Tensor] = {}
        self.tested: dict[str, Tensor] = {}
        self.rough: dict[str, str] = {}  # tested sites that jump with a free cell, and why
        self._inverses: dict[tuple[str, str, str], Inverse] = {}
        self._probe = EquationProbe(roles, shared, params)
        with isolated(), torch.no_grad():
            self._enumerate_deterministic()
            self.behind = roles.unknowns_behind(self._probe.pinned, lambda v: v.parents)
            self._explain_deterministic()
            for v in (v for v in roles.sites if v.kind == "sample"):
                self._sample_site(v, tops.get(v.name))
            self._check_combinations()

    @property
    def are_integrated(self) -> bool:
        """Whether there are free cells, and they are integrated out instead of being sampled."""
        return bool(self.free) and self.plan.integrates

    @cached_property
    def free_counts(self) -> Tensor:
        """How many free cells each row has."""
        return side_by_side(self.free, torch.arange(self.roles.n)).sum(1)

    @property
    def free_size(self) -> int:
        """The numbers in one draw of the sites that have free cells, observed cells included."""
        return sum(mask.numel() for mask in self.free.values())

    def with_plan(self, **changes: Any) -> Self:
        other = copy.copy(self)
        other.plan = self.plan._replace(**changes)
        return other

    @property
    def runs(self) -> Tensor:
        """A code for each row. Given what is shared, rows with different codes are independent."""
        return torch.arange(self.roles.n)

    @property
    def of_independent_rows(self) -> "Unknowns":
        """The same model's unknowns in a table whose rows can each be scored alone."""
        return self

    @property
    def signature(self) -> list[object]:
        """What may turn out differently when the model is probed at other parameters."""
        links = [(k.u.name, k.sites, k.readouts, k.affine) for k in self.links]
        return [links, {name: values.tolist() for name, values in self.domains.items()}]

    def _continuous(self, behind: Mapping[str, Tensor]) -> dict[str, Tensor]:
        variables = self.program.variables
        return {
            k: rows
            for k, rows in behind.items()
            if variables[k].kind == "sample" and not variables[k].discrete
        }

    def _seen_parents(self, v: Variable) -> set[str]:
        if not self.program.branched:
            return set(v.parents)
        return set(self.program.variables_of(v.reads))

    def _enumerate_deterministic(self) -> None:
        """Sum over an unobserved discrete result, where that makes its own noise solvable or
        breaks a long chain into steps."""
        roles = self.roles
        behind_sites = roles.unknowns_behind({}, self._seen_parents)
        wide = any(len(behind) > _WIDE_SCOPE for behind in behind_sites.values())
        wanted = {}
        for v in (v for v in roles.sites if v.kind == "deterministic" and not v.shape):
            behind = behind_sites[v.name] if wide else self._continuous(behind_sites[v.name])
            if behind and not self.program.rows.interfere:
                rows = roles.hidden[v.name] & ~roles.interval[v.name] & ~roles.carries
                rows = rows & torch.stack(list(behind.values())).any(0)
                if rows.any() and self._probe.takes_few_values(v, rows):
                    wanted[v.name] = rows
        self._probe.find_domains(wanted)
        self.summed |= self._probe.pinned
        self.domains |= self._probe.domains

    def _tasks(self) -> list[_Task]:
        roles, tasks = self.roles, []
        for y in (v for v in roles.sites if v.kind == "deterministic"):
            exact, interval = roles.explained[y.name], roles.interval[y.name]
            summed = self.summed.get(y.name, torch.zeros_like(exact))
            rows = in_rows(exact | interval)
            if rows.any() and y.name not in self.summed and self._probe.is_continuous(y, rows):
                clipped = torch.zeros_like(exact)
                if exact.any():
                    clipped = self._probe.plateau_cells(y, self.behind[y.name])
                tasks += [_Task(y, exact & ~clipped, "value"), _Task(y, interval, "bound")]
                tasks.append(_Task(y, clipped, "plateau"))
            else:
                tasks.append(_Task(y, exact | interval | summed, "comparison"))
        return [task for task in tasks if task.cells.any()]

    def _explain_deterministic(self) -> None:
        """Give each known deterministic value an unknown of its own, from the last cause back.

        An unknown is a site's own if no site that is still unexplained depends on it. Solving in
        the reverse of that order makes the Jacobian triangular.
        """
        behind_sites = self.roles.unknowns_behind(self._probe.pinned, self._seen_parents)
        tasks, stage = self._tasks(), 0
        while self._claim(tasks, behind_sites, stage, together=False) or self._claim(
            tasks, behind_sites, stage, together=True
        ):
            stage -= 1
        for y, cells, by in (task for task in tasks if task.cells.any()):
            rows = in_rows(cells)
            loose = [
                k for k, r in self._continuous(behind_sites[y.name]).items() if (r & rows).any()
            ]
            problems = (
                s.problem for key, s in self._inverses.items() if key[0] == y.name and s.problem
            )
            why = next(problems, f"it shares {listing(loose)} with another observed site")
            # With nothing unknown behind it in these rows, it may be a known number after all.
            if by in ("value", "plateau") and self._probe.is_continuous(y, rows):
                raise self._no_density(y, rows, why if loose else "it has no noise of its own")
            self.tested[y.name] = self.tested.get(y.name, False) | cells
            if loose:
                self.rough[y.name] = why

    def _inverse(self, task: _Task, u: Variable, behind_sites: UnknownsBehind) -> Inverse:
        key = task.y.name, u.name, task.by
        if key not in self._inverses:
            cells = task.cells & in_cells(behind_sites[task.y.name][u.name], task.y.shape)
            self._inverses[key] = self._probe.inverse(task.y, u, cells, task.by)
        return self._inverses[key]

    def _claim(
        self, tasks: list[_Task], behind_sites: UnknownsBehind, stage: int, together: bool
    ) -> bool:
        """Link every task that has an unknown to itself, or `together`, all that share one."""
        before, waiting = len(self.links), [in_rows(task.cells) for task in tasks]
        candidates = [
            v for v in reversed(self.roles.sites) if v.kind == "sample" and not v.discrete
        ]
        for u in (v for v in candidates if v.elementwise):
            users = {
                i: waiting[i] & behind_sites[t.y.name][u.name]
                for i, t in enumerate(tasks)
                if u.name in behind_sites[t.y.name]
            }
            if not users:
                continue
            # An interval on the unknown can be narrowed by cuts, but leaves no room for a root.
            unseen = ~in_rows(self.roles.exact[u.name])
            bounded = in_rows(self.roles.interval[u.name])
            usable = (
                rows & unseen & ~(bounded & (tasks[i].by == "value")) for i, rows in users.items()
            )
            table = torch.stack(list(usable), 1)
            for pattern in table.unique(dim=0):
                group = [i for i, used in zip(users, pattern, strict=True) if used]
                rows = (table == pattern).all(1)
                shared = len({tasks[i].y.name for i in group}) > 1
                if shared and not (
                    together and not u.shape and all(tasks[i].by != "value" for i in group)
                ):
                    continue
                parts = [group] if shared else [[i] for i in group]
                for part in parts:
                    self._link(tasks, part, u, rows, behind_sites, stage)
            if together and len(self.links) > before:
                break
        return len(self.links) > before

    def _link(
        self,
        tasks: list[_Task],
        part: list[int],
        u: Variable,
        rows: Tensor,
        behind_sites: UnknownsBehind,
        stage: int,
    ) -> None:
        if u.shape and u.shape != tasks[part[0]].y.shape:
            return  # an array is solved cell by cell, from a site of its own shape
        for i in part:
            rows = rows & in_rows(tasks[i].cells)
        cells = tasks[part[0]].cells & in_cells(rows, u.shape) if u.shape else rows
        for link in (k for k in self.links if k.u is u):
            cells = cells & ~link.cells
        if not cells.any():
            return
        inverses = [self._inverse(tasks[i], u, behind_sites) for i in part]
        if any(s.problem for s in inverses):
            return
        readouts = tuple(dict.fromkeys(r for s in inverses for r in s.readouts))
        sites = tuple(tasks[i].y.name for i in part)
        affine = all(s.affine for s in inverses)
        self.links.append(
            Link(u, sites, cells, readouts, affine, inverses[0].rising, stage, inverses[0].scale)
        )
        for i in part:
            done = cells if u.shape else in_cells(cells, tasks[i].y.shape)
            tasks[i] = tasks[i]._replace(cells=tasks[i].cells & ~done)

    def _no_density(self, y: Variable, rows: Tensor, why: str) -> DataError:
        # That reason, from `invertibility`, names its rows already.
        where = "" if why.startswith("a whole range") else f" {self.evidence.units.where(rows)}"
        return DataError(
            f"Cannot condition on the deterministic site {y.name!r}{where}: {why}. Give it noise "
            f"of its own, as in `pyro.sample({y.name!r}, dist.Normal(value, sd))`; or give the "
            "evidence as a `pandas.Interval`, which also expresses censoring; or drop its column."
        )

    def _sample_site(self, v: Variable, top: int | None) -> None:
        roles, name = self.roles, v.name
        hidden, interval = roles.hidden[name], roles.interval[name]
        if v.family in ("ZeroInflatedDistribution", "Hurdle") and not v.discrete and hidden.any():
            raise DataError(
                f"{name!r} is unobserved {self.evidence.units.where(hidden)} and has observed "
                "effects, but it is partly a point mass and partly continuous. Write it as a "
                "Bernoulli site times a continuous one."
            )
        if v.discrete and hidden.any():
            top = top or first_top(self.evidence, [name])
            self.summed[name], self.domains[name] = hidden, domain(v, top)
            if is_cut_off(v, self.domains[name]):
                self.tops[name] = top
            if (hidden & interval).any():
                self.tested[name] = hidden & interval
            interval = interval & ~hidden
        for link in (k for k in self.links if k.u is v):
            interval = interval & ~link.cells  # the link's own cuts keep to it
        if interval.any():
            self.bounded[name] = interval
        if v.discrete:
            return
        free, confined = hidden.clone(), hidden & interval
        for link in (k for k in self.links if k.u is v):
            others = (
                roles.relevant[k] & behind[name]
                for k, behind in self.behind.items()
                if name in behind and k not in link.sites and self.has_term(k)
            )
            used = in_cells(torch.stack([torch.zeros_like(in_rows(free)), *others]).any(0), v.shape)
            # A cell that is only confined needs a sampler if another site reads its value.
            used = (used | self.program.rows.interfere) & (not link.solves)
            free &= ~link.cells | used
            confined |= link.cells & used
        if free.any():
            self.free[name] = (
                free if free_shape(v) == v.shape else in_cells(in_rows(free), free_shape(v))
            )
        if confined.any():
            self.confined[name] = confined

    def has_term(self, name: str) -> bool:
        if self.program.variables[name].kind != "deterministic":
            return True
        return name in self.tested or any(name in link.sites for link in self.links)

    def _check_combinations(self) -> None:
        if self.summed and self.roles.are_coupled:
            raise ModelError(
                f"The discrete and unobserved {listing(self.summed)} cannot be summed out one unit "
                "at a time, because units affect each other or a shared site. Fill in the missing "
                "values, or make the cluster the unit."
            )
        spilling = [k for k in self.links if self._probe.spills(k.u, k.sites)]
        if spilling:
            raise self._no_density(
                self.program.variables[spilling[0].sites[0]],
                in_rows(spilling[0].cells),
                f"it depends on {spilling[0].u.name!r} of other units",
            )
        scaled = [v.name for v in self.roles.sites if v.scaled]
        if scaled and (self.summed or self.free or self.links):
            raise ModelError(
                f"Site {scaled[0]!r} is weighted with `poutine.scale`, and units have unobserved "
                "variables, which a weight would distort. Remove the scale. If a row stands for "
                "several units, name a column with their number in `counts=`."
            )
