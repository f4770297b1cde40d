"""The causal graph that users hold."""

import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any

import networkx as nx

from cfpp.errors import QueryError, listing, unknown_name
from cfpp.graph.formulas import Probability, product, total
from cfpp.graph.identification import ID, Hedge, Identification, derive
from cfpp.graph.mixed import Mixed, Nodes
from cfpp.graph.recoverability import complete_cases_suffice, effect_obstacles, indicators_of
from cfpp.graph.verma import VermaConstraint, constraints

Names = str | Collection[str]
_MAX_SETS = 1000
_MAX_MEDIATORS = 12


def _subsets(nodes: Sequence[str]) -> Iterator[tuple[str, ...]]:
    return (s for size in range(1, len(nodes) + 1) for s in itertools.combinations(nodes, size))


def _is(names: Sequence[str]) -> str:
    return "is" if len(names) == 1 else "are"


class Graph:
    """A causal graph over observed variables.

    Parameters
    ----------
    edges
        Pairs `(cause, effect)`. For a long table, `(cause, effect, steps)` is an edge from that
        many periods earlier. Those are kept in `lagged`.
    confounded
        Pairs, or larger groups, that share an unobserved cause: the bidirected edges.
    nodes
        Variables with no edges, or the order in which to list them.
    given
        Variables taken as given, which may be related to each other in any way.
    groups
        Names that stand for several nodes, as a matrix does for its columns.
    missing
        The partly observed variables, each with its indicator: the node, or nodes, whose value says
        when it is missing. With none, as in `{"y": ()}`, it is assumed to be missing at random.
    hidden, computed
        With lagged edges: the nodes that are not observed, such as a hidden state, and those that
        have no noise of their own, such as a running total. `unrolled` turns both into edges.

    Raises
    ------
    cfpp.errors.QueryError
        If the edges form a cycle.

    Examples
    --------
    >>> graph = cfpp.Graph([("z", "t"), ("t", "y")], confounded=[("t", "y")])
    >>> graph.instruments("t", "y")
    ['z']
    """

    def __init__(
        self,
        edges: Iterable[tuple[str, str] | tuple[str, str, int]],
        confounded: Iterable[Collection[str]] = (),
        *,
        nodes: Iterable[str] = (),
        given: Collection[str] = (),
        groups: Mapping[str, Collection[str]] | None = None,
        missing: Mapping[str, Names] | None = None,
        hidden: Names = (),
        computed: Names = (),
    ) -> None:
        listed: list[Any] = list(edges)
        confounded = list(confounded)
        nodes, given = ([n] if isinstance(n, str) else list(n) for n in (nodes, given))
        if any(isinstance(edge, str) or len(edge) < 2 for edge in (*listed, *confounded)):
            raise QueryError(
                "Give edges as pairs of names, as in `Graph([('x', 'y')], confounded=[('x', "
                "'y')])`."
            )
        dag = nx.empty_graph([*nodes, *given], nx.DiGraph)
        lagged = [
            tuple(edge) for edge in listed if len(edge) == 3 and isinstance(edge[2], Integral)
        ]
        if any(steps < 0 for _, _, steps in lagged):
            raise QueryError("The `steps` of an edge count periods into the past, from 1.")
        self.lagged: list[tuple[str, str, int]] = [e for e in dict.fromkeys(lagged) if e[2]]
        dag.add_edges_from(edge[:2] for edge in listed if tuple(edge) not in self.lagged)
        dag.add_nodes_from(node for edge in self.lagged for node in edge[:2])
        dag.add_nodes_from(node for group in confounded for node in group)
        if not nx.is_directed_acyclic_graph(dag):
            raise QueryError(
                f"The edges form a cycle: {listing(a for a, _ in nx.find_cycle(dag))}. If one acts "
                "with a delay, write it as `(cause, effect, 1)`, or give each time its own node."
            )
        self.nodes: list[str] = list(nx.lexicographical_topological_sort(dag, list(dag).index))
        self.edges: list[tuple[str, str]] = list(dag.edges)
        pairs = (
            pair for group in confounded for pair in itertools.combinations(self._listed(group), 2)
        )
        self.confounded: list[tuple[str, str]] = list(dict.fromkeys(pairs))
        self.given, self._groups = self._listed(given), dict(groups or {})
        self._in_a_period = Mixed(
            dag, tuple(frozenset(g) for g in (*self.confounded, self.given) if len(g) > 1)
        )
        self.hidden, self.computed = map(self._listed, self._sets(hidden, computed))
        if (self.hidden or self.computed) and not self.lagged:
            raise QueryError("Without lagged edges, give a hidden cause's effects in `confounded`.")
        self.missing: dict[str, tuple[str, ...]] = {}
        for name, indicators in (missing or {}).items():
            partial, selecting = self._sets(name, indicators)
            self.missing |= dict.fromkeys(partial, self._listed(selecting))

    @property
    def _mixed(self) -> Mixed:
        """The graph that the algorithms work on."""
        if self.lagged:
            raise QueryError(
                "This graph has edges from earlier periods, so its nodes stand for many variables. "
                "Ask this of `graph.unrolled(periods)`, which has a node for each."
            )
        return self._in_a_period

    def unrolled(self, periods: int) -> "Graph":
        """The graph with a copy of each node for every period, named as in `"dose[0]"`.

        Parameters
        ----------
        periods
            How many. Edges from before the first are left out.

        Returns
        -------
        Graph
            It has no lagged edges, and no hidden or computed nodes.

        Examples
        --------
        >>> sorted(cfpp.Graph([("dose", "level", 1)]).unrolled(2).nodes)
        ['dose[0]', 'dose[1]', 'level[0]', 'level[1]']
        """

        def copies(names: Iterable[str]) -> list[list[str]]:
            return [[f"{name}[{t}]" for name in names] for t in range(periods)]

        edges = [*((a, b, 0) for a, b in self.edges), *self.lagged]
        dag = nx.empty_graph(itertools.chain(*copies(self.nodes)), nx.DiGraph)
        dag.add_edges_from(
            (f"{a}[{t - k}]", f"{b}[{t}]") for a, b, k in edges for t in range(k, periods)
        )
        hidden = set(itertools.chain(*copies([*self.hidden, *self.computed])))
        from_hidden = nx.subgraph_view(dag, filter_edge=lambda cause, _: cause in hidden)

        def observed_effects(*causes: str) -> list[str]:
            """The observed nodes among these, and the first ones on each path from the others."""
            reached = set(causes).union(*(nx.descendants(from_hidden, node) for node in causes))
            return [node for node in dag if node in reached and node not in hidden]

        observed = [node for node in dag if node not in hidden]
        causes = [copy for pair in self.confounded for copy in copies(pair)]
        causes += [copy for node in self.hidden for copy in copies([node])]
        groups = [observed_effects(*group) for group in causes]
        return Graph(
            [(a, b) for a in observed for b in observed_effects(*dag.succ[a])],
            [group for group in groups if len(group) > 1],
            nodes=observed,
            given=list(itertools.chain(*copies(self.given))),
        )

    def _listed(self, nodes: Iterable[str]) -> tuple[str, ...]:
        return tuple(sorted(set(nodes), key=self.nodes.index))

    def _sets(self, *parts: Names) -> list[Nodes]:
        node_sets = []
        for part in parts:
            names = [
                n
                for name in ([part] if isinstance(part, str) else part)
                for n in ([name] if name in self.nodes else self._groups.get(name, [name]))
            ]
            for name in names:
                if name not in self.nodes:
                    raise unknown_name(name, self.nodes)
            node_sets.append(frozenset(names))
        if twice := [n for a, b in itertools.combinations(node_sets, 2) for n in a & b]:
            raise QueryError(f"{twice[0]!r} is given twice. The sets must not overlap.")
        return node_sets

    def _pair(self, treatment: str, outcome: str) -> tuple[str, str]:
        t, y = self._sets(treatment, outcome)
        if len(t) != 1 or len(y) != 1:
            raise QueryError(
                "This takes one treatment and one outcome. For several, use `identify`."
            )
        return next(iter(t)), next(iter(y))

    def separated(self, a: Names, b: Names, given: Names = ()) -> bool:
        """Whether some variables are d-separated, and so independent, given some others.

        Parameters
        ----------
        a, b, given
            Each is a name, or several. No name may be in two of them.

        Returns
        -------
        bool
            True if every path between `a` and `b` is blocked.

        Raises
        ------
        cfpp.errors.QueryError
            If the graph has lagged edges. Ask this of `unrolled` instead.

        Examples
        --------
        >>> fit.graph().separated("t", "cured", given="y")
        True
        """
        return self._mixed.separated(*self._sets(a, b, given))

    def districts(self) -> list[set[str]]:
        """The groups that bidirected edges connect.

        Returns
        -------
        list of set of str
            Every variable is in one. One with no such edge is alone in its set.

        Raises
        ------
        cfpp.errors.QueryError
            If the graph has lagged edges. Ask this of `unrolled` instead.

        Examples
        --------
        >>> len(cfpp.Graph([("z", "t"), ("t", "y")], confounded=[("t", "y")]).districts())
        2
        """
        return [set(district) for district in self._mixed.districts()]

    def fixable(self) -> list[str]:
        """The variables whose effect on all the others is identified.

        Returns
        -------
        list of str
            Those that have no descendant in their own district.

        Raises
        ------
        cfpp.errors.QueryError
            If the graph has lagged edges. Ask this of `unrolled` instead.
        """
        district_of = {node: district for district in self._mixed.districts() for node in district}
        return [n for n in self.nodes if district_of[n] & self._mixed.descendants([n]) == {n}]

    def independences(self) -> list[tuple[str, str, tuple[str, ...]]]:
        """Each pair that can be separated, with a minimal set that does it.

        Returns
        -------
        list of tuple
            Each is two names, and the names that they are independent given.

        Raises
        ------
        cfpp.errors.QueryError
            If the graph has lagged edges. Ask this of `unrolled` instead.

        Examples
        --------
        >>> cfpp.Graph([("a", "b"), ("b", "c")]).independences()
        [('a', 'c', ('b',))]
        """
        pairs = (
            p
            for p in itertools.combinations(self.nodes, 2)
            if p not in self.edges and not set(p) <= set(self.given)
        )
        separators = ((a, b, self._mixed.separator([a], [b], self.nodes)) for a, b in pairs)
        return [(a, b, self._listed(given)) for a, b, given in separators if given is not None]

    def verma_constraints(self) -> list[VermaConstraint]:
        """The equalities that hidden causes leave testable between variables that no set separates.

        Returns
        -------
        list of VermaConstraint
            One for each such pair that has any. Each prints itself, and has `evaluate(joint)`.

        Raises
        ------
        cfpp.errors.QueryError
            If the graph has lagged edges. Ask this of `unrolled` instead.
        """
        return constraints(self._mixed, self.nodes)

    def adjustment_set(self, treatment: str, outcome: str) -> set[str] | None:
        """One minimal set that meets the back-door criterion, however many there are.

        Parameters
        ----------
        treatment, outcome
            Their names.

        Returns
        -------
        set of str, or None
            It is None if no set will do, and empty if there is nothing to adjust for.

        Raises
        ------
        cfpp.errors.QueryError
            If the graph has lagged edges. Ask this of `unrolled` instead.

        Examples
        --------
        >>> fit.graph().adjustment_set("t", "y")
        {'age'}
        """
        return next(iter(self.adjustment_sets(treatment, outcome, limit=1)), None)

    def adjustment_sets(
        self, treatment: str, outcome: str, limit: int | None = None
    ) -> list[set[str]]:
        """The minimal sets that meet the back-door criterion.

        Parameters
        ----------
        treatment, outcome
            Their names.
        limit
            Stop at this many. Without it, over 1,000 sets are an error.

        Returns
        -------
        list of set of str
            Smallest first. There may be none.

        Raises
        ------
        cfpp.errors.QueryError
            If there are over 1,000 sets and no `limit`, or the graph has lagged edges.

        Examples
        --------
        >>> fit.graph().adjustment_sets("t", "y")
        [{'age'}]
        """
        t, y = self._pair(treatment, outcome)
        allowed = self._mixed.nodes - self._mixed.descendants([t])
        every_set = self._mixed.without_edges(out_of=[t]).separators(t, y, allowed)
        valid_sets = list(itertools.islice(every_set, _MAX_SETS + 1 if limit is None else limit))
        if limit is None and len(valid_sets) > _MAX_SETS:
            raise QueryError(
                f"There are over {_MAX_SETS} minimal sets. `adjustment_set` gives one, and "
                "`limit=` some."
            )
        return [set(s) for s in sorted(valid_sets, key=lambda s: (len(s), self._listed(s)))]

    def adjustment_problems(self, treatment: str, outcome: str, given: Names) -> list[str]:
        """What is wrong with adjusting for some variables.

        Parameters
        ----------
        treatment, outcome
            Their names.
        given
            The variables to adjust for.

        Returns
        -------
        list of str
            A sentence for each fault. There is none if they meet the back-door criterion.

        Raises
        ------
        cfpp.errors.QueryError
            If the graph has lagged edges. Ask this of `unrolled` instead.

        Examples
        --------
        >>> fit.graph().adjustment_problems("t", "y", given=["age"])
        []
        """
        (t, y), graph = self._pair(treatment, outcome), self._mixed
        given = self._sets(treatment, outcome, given)[2]
        after, back = graph.descendants([t]), graph.without_edges(out_of=[t])
        problems, before = [], given - after
        for name in self._listed(given & after):
            if name in graph.ancestors([y]):
                problems.append(
                    f"{name!r} is a mediator: adjusting for it removes part of the effect."
                )
            elif not back.separated([name], [y], before):
                problems.append(
                    f"{name!r} is a collider, caused by {t!r} and tied to {y!r}: adjusting for it "
                    "can make up an effect."
                )
            else:
                problems.append(f"{name!r} is caused by {t!r}, so it is not a confounder.")
        if not back.separated([t], [y], before):
            opening = [n for n in self._listed(before) if back.separated([t], [y], before - {n})]
            opening = opening or [n for n in self._listed(before) if back.separated([t], [y], ())]
            problems += [
                f"{n!r} is a collider: adjusting for it opens a back-door path." for n in opening
            ]
            if not opening:
                problems.append(f"A back-door path from {t!r} to {y!r} is left open.")
        return problems

    def front_doors(self, treatment: str, outcome: str) -> list[tuple[set[str], set[str]]]:
        """The minimal sets of mediators that meet the front-door criterion.

        Parameters
        ----------
        treatment, outcome
            Their names.

        Returns
        -------
        list of tuple
            Each is a set of mediators, and the set that must be adjusted for beside them.

        Raises
        ------
        cfpp.errors.QueryError
            If there are too many mediators to search, or the graph has lagged edges.

        Examples
        --------
        >>> cfpp.Graph([("t", "m"), ("m", "y")], confounded=[("t", "y")]).front_doors("t", "y")
        [({'m'}, set())]
        """
        (t, y), graph = self._pair(treatment, outcome), self._mixed
        between = self._listed((graph.descendants([t]) & graph.ancestors([y])) - {t, y})
        if len(between) > _MAX_MEDIATORS:
            raise QueryError(
                f"There are over {_MAX_MEDIATORS} mediators to choose among. Use `identify`."
            )
        covariates = self._listed(graph.ancestors([t, y]) - graph.descendants([t]))
        # All the covariates together may open a path that a few of them do not.
        choices = [(), *itertools.islice(_subsets(covariates), 255), covariates]
        doors: list[tuple[set[str], set[str]]] = []
        for mediators in _subsets(between):
            if any(set(mediators) >= smaller for smaller, _ in doors):
                continue
            cut = graph.without_edges(out_of=mediators)
            if y in cut.descendants([t]):
                continue
            back = graph.without_edges(out_of=[t])
            fits = (
                w
                for w in choices
                if back.separated([t], mediators, w) and cut.separated(mediators, [y], [t, *w])
            )
            doors += [(set(mediators), set(w)) for w in itertools.islice(fits, 1)]
        return doors

    def instruments(self, treatment: str, outcome: str, given: Names = ()) -> list[str]:
        """The instrumental variables for an effect.

        Parameters
        ----------
        treatment, outcome
            Their names.
        given
            Variables that are adjusted for.

        Returns
        -------
        list of str
            Those that are tied to the treatment, and to the outcome only through it.

        Raises
        ------
        cfpp.errors.QueryError
            If the graph has lagged edges. Ask this of `unrolled` instead.
        """
        (t, y), graph = self._pair(treatment, outcome), self._mixed
        given = self._sets(treatment, outcome, given)[2]
        after, back = graph.descendants([t, y]), graph.without_edges(out_of=[t])
        candidates = () if given & after else (n for n in self.nodes if n not in after | given)
        return [
            z
            for z in candidates
            if not graph.separated([z], [t], given) and back.separated([z], [y], given)
        ]

    def conditional_instruments(self, treatment: str, outcome: str) -> dict[str, set[str]]:
        """The variables that are instruments once some others are adjusted for.

        Parameters
        ----------
        treatment, outcome
            Their names.

        Returns
        -------
        dict
            For each instrument, a minimal set that it must be given, which may be empty.

        Raises
        ------
        cfpp.errors.QueryError
            If the graph has lagged edges. Ask this of `unrolled` instead.
        """
        (t, y), graph = self._pair(treatment, outcome), self._mixed
        before, back = graph.nodes - graph.descendants([t, y]), graph.without_edges(out_of=[t])
        separator_of = {z: back.separator([z], [y], before) for z in self._listed(before)}
        return {
            z: set(w)
            for z, w in separator_of.items()
            if w is not None and z in self.instruments(t, y, w)
        }

    def identify(self, treatment: Names, outcome: Names) -> Identification:
        """Whether P(outcome | do(treatment)) follows from the observed distribution, and how.

        Parameters
        ----------
        treatment, outcome
            A name, or several.

        Returns
        -------
        Identification
            True if it does. Where variables are partly observed, the probabilities in its formula
            must also be recoverable, and its `assumption` says what that takes.

        Raises
        ------
        cfpp.errors.QueryError
            If the graph has lagged edges. Ask this of `unrolled` instead.

        Examples
        --------
        >>> bool(cfpp.Graph([("t", "y")], confounded=[("t", "y")]).identify("t", "y"))
        False
        """
        graph, (t, y) = self._mixed, self._sets(treatment, outcome)
        in_full_data = self._identify_in(graph, t, y)
        if not (self.missing and in_full_data and graph.descendants(t) & y):
            return in_full_data
        identification, culprits = in_full_data, set[str]()
        # A variable that cannot be recovered is as good as unobserved, and may not be needed.
        while identification:
            indicators = {n: set(self.missing[n]) & graph.nodes for n in self.missing}
            blocking = effect_obstacles(graph, t, y, indicators)
            if not blocking:
                return replace(identification, assumption=self._assumption(graph.ancestors(t | y)))
            culprits |= blocking
            dispensable = blocking - t - y - indicators_of(graph.nodes, indicators)
            if not dispensable:
                culprits = set(blocking)
                break
            graph = graph.without_observing(dispensable)
            identification = self._identify_in(graph, t, y)
        names = self._listed(culprits)
        reason = (
            f"whether {listing(names)} is missing "
            f"({listing(self._listed(indicators_of(names, self.missing)))}) is tied to the missing "
            "value itself, so it is missing not at random"
        )
        return replace(in_full_data, method=reason, expression=None, not_recoverable=names)

    def _identify_in(self, graph: Mixed, treatment: Nodes, outcome: Nodes) -> Identification:
        """As if every node of `graph` were observed in every row."""
        t, y = self._listed(treatment), self._listed(outcome)
        if not graph.descendants(t) & outcome:
            return Identification(t, y, "the treatment does not reach the outcome", Probability(y))
        allowed = graph.nodes - graph.descendants(t)
        covariates = graph.without_edges(out_of=t).separator(t, y, allowed)
        if covariates is not None:
            w = self._listed(covariates)
            adjusted = product([Probability(y, (*t, *w)), *([Probability(w)] if w else [])])
            return Identification(t, y, "back door" if w else "no confounding", total(w, adjusted))
        try:
            formula = derive(graph, self._listed(graph.nodes), treatment, outcome)
        except Hedge as hedge:
            return Identification(t, y, f"unobserved causes tie {listing(hedge.args, 10)} together")
        return Identification(t, y, ID, formula)

    def _assumption(self, relevant: Nodes) -> str:
        """What recovering the distribution of these nodes assumes about their missing cells."""
        partial = self._listed(relevant & self.missing.keys())
        sentences = []
        if unexplained := [n for n in partial if not self.missing[n]]:
            sentences.append(
                f"This assumes that {listing(unexplained)} {_is(unexplained)} missing at random: "
                "given what is observed, being missing does not depend on the missing value."
            )
        if explained := [n for n in partial if self.missing[n]]:
            selecting = indicators_of(explained, self.missing)
            causes = self._mixed.ancestors(selecting) - selecting
            how = "" if causes & self.missing.keys() else "at random, "
            sentences.append(
                f"This assumes that {listing(explained)} {_is(explained)} missing {how}only for "
                f"the reasons that the graph gives to {listing(self._listed(selecting))}."
            )
        return " ".join(sentences)

    def complete_cases_suffice(self, variables: Names, given: Names = ()) -> bool:
        """Whether P(variables | given) can be read from just the rows that have all of them.

        Parameters
        ----------
        variables, given
            A name, or several.

        Returns
        -------
        bool
            False if an indicator of missingness is tied to `variables`, given the others. A partly
            observed variable with no indicator is assumed not to be.

        Raises
        ------
        cfpp.errors.QueryError
            If the graph has lagged edges. Ask this of `unrolled` instead.
        """
        nodes, conditions = self._sets(variables, given)
        return complete_cases_suffice(self._mixed, nodes, conditions, self.missing)

    def swig(self, do: Names | Mapping[str, Any]) -> "Graph":
        """The single-world intervention graph.

        Parameters
        ----------
        do
            The variables that are set, or a dict of their values.

        Returns
        -------
        Graph
            Each variable that is set splits into its natural value and a node `do(...)`.

        Raises
        ------
        cfpp.errors.QueryError
            If the graph has lagged edges. Ask this of `unrolled` instead.
        """
        (split,) = self._sets(do if isinstance(do, str) else list(do))
        shown = {
            n: f"{n}={do[n]}" if isinstance(do, Mapping) and n in do else n
            for n in self._listed(split)
        }
        cut = self._mixed.without_edges(into=split)
        names = {}
        for node in self.nodes:
            behind = cut.ancestors(self._mixed.dag.pred[node])
            fixed = [label for n, label in shown.items() if n in behind]
            names[node] = f"{node}({', '.join(fixed)})" if fixed else node
        edges = [(f"do({shown[a]})" if a in split else names[a], names[b]) for a, b in self.edges]
        confounded = [(names[a], names[b]) for a, b in self.confounded]
        return Graph(
            edges,
            confounded,
            nodes=[*names.values(), *(f"do({s})" for s in shown.values())],
            given=[names[n] for n in self.given],
        )

    def twin(self, do: Names | Mapping[str, Any], suffix: str = "_cf") -> "Graph":
        """The twin network, in which the factual and the changed world share their noise.

        Parameters
        ----------
        do
            The variables that are set, or a dict of their values.
        suffix
            What is added to a variable's name for its copy.

        Returns
        -------
        Graph
            It has a copy of all that the intervention reaches.

        Raises
        ------
        cfpp.errors.QueryError
            If the graph has lagged edges. Ask this of `unrolled` instead.

        Examples
        --------
        >>> "y_cf" in fit.graph().twin("t").nodes
        True
        """
        (fixed,) = self._sets(do if isinstance(do, str) else list(do))
        reached = self._mixed.descendants(fixed)
        copy = {n: n + suffix if n in reached else n for n in self.nodes}
        edges = [(copy[a], copy[b]) for a, b in self.edges if b in reached - fixed]
        shared = [{n, copy[n]} for n in reached - fixed]
        shared += [{*pair, *(copy[n] for n in pair if n not in fixed)} for pair in self.confounded]
        given = [*self.given, *(copy[n] for n in self.given if n not in fixed)]
        return Graph(
            [*self.edges, *edges], shared, nodes=[*self.nodes, *copy.values()], given=given
        )

    def to_networkx(self, hidden: bool = True) -> Any:
        """The graph as NetworkX holds it.

        Parameters
        ----------
        hidden
            Whether each unobserved cause becomes a node, whose attribute `hidden` is true.

        Returns
        -------
        networkx.DiGraph
            A copy, which may be changed.

        Raises
        ------
        cfpp.errors.QueryError
            If the graph has lagged edges. Ask this of `unrolled` instead.
        """
        graph = nx.DiGraph(self._mixed.dag)
        if not hidden:
            return graph
        for cause in self._mixed.hidden:
            graph.add_node(name := f"U({', '.join(self._listed(cause))})", hidden=True)
            graph.add_edges_from((name, child) for child in cause)
        return graph

    def plot(self, ax: Any = None) -> Any:
        """Draw the graph.

        Dashed arcs are unobserved causes, grey nodes are taken as given, and dotted nodes are
        hidden or partly so. Numbered arcs come from earlier periods.

        Parameters
        ----------
        ax
            The axes to draw on. By default there is a new figure.

        Returns
        -------
        matplotlib.axes.Axes
            The axes that were drawn on.

        Examples
        --------
        >>> ax = fit.graph().plot()
        """
        from cfpp.plots.causal_graph import draw  # matplotlib is slow to import

        return draw(
            self._in_a_period.dag,
            self.confounded,
            self.given,
            [*self.missing, *self.hidden],
            self.lagged,
            ax,
        )

    def _repr_png_(self) -> bytes:
        from cfpp.plots.style import png

        return png(self.plot())

    def __repr__(self) -> str:
        lines = [
            f"{', '.join(parents)} -> {n}"
            for n in self.nodes
            if (parents := self._listed(self._in_a_period.dag.pred[n]))
        ]
        for node in self.nodes:
            causes = [(cause, steps) for cause, effect, steps in self.lagged if effect == node]
            if lags := [f"lag({a})" if k == 1 else f"lag({a}, {k})" for a, k in causes]:
                lines.append(f"{', '.join(lags)} -> {node}")
        lines += [f"{a} <-> {b}" for a, b in self.confounded]
        if self.given:
            lines.append(f"given: {', '.join(self.given)}")
        if self.hidden:
            lines.append(f"hidden: {', '.join(self.hidden)}")
        for name, indicators in self.missing.items():
            why = f"as {', '.join(indicators)} says" if indicators else "assumed at random"
            lines.append(f"{name} is partly missing, {why}")
        return "\n  ".join([f"Graph of {len(self.nodes)} variables", *lines])
