"""What one capture shows of each site's parents, of its indices, and of what Python has read."""

from dataclasses import dataclass
from functools import cached_property

from cfpp.noise.families import limits
from cfpp.reading.capture import Capture
from cfpp.reading.tracer import IndexUse
from cfpp.structure import rules
from cfpp.structure.dependence import Lookup, offset_from_variable, sources_of
from cfpp.structure.operators import NOTHING, Node, OperatorGraph, Place, Source, Sources


def _without_early(sources: Sources) -> Sources:
    return frozenset(source for source in sources if source.origin != "early")


@dataclass(eq=False)
class Analysis:
    """A finished capture, with the sources of its nodes worked out by column."""

    capture: Capture

    @cached_property
    def graph(self) -> OperatorGraph:
        records = self.capture.sites.values()
        equations = {r.name: r.nodes.mechanism for r in records if r.kind == "deterministic"}
        return OperatorGraph(self.capture.tracer.recorder.nodes, equations)

    @cached_property
    def _covariances(self) -> list[Node]:
        """The matrices over pairs of rows that the model factorises, or gives to a distribution."""
        square = (self.capture.rows, self.capture.rows)
        factorised = (n.inputs[0] for n in self.graph.nodes if n.operator in rules.FACTORISATIONS)
        return [*self.capture.covariances, *(n for n in factorised if n.shape[-2:] == square)]

    @cached_property
    def _sources(self) -> dict[Node, Sources]:
        tracer = self.capture.tracer
        wanted = {*self._covariances, *(escape.node for escape in tracer.escapes)}
        wanted |= {use.indices for use in tracer.index_uses}
        for record in self.capture.sites.values():
            wanted |= {*record.inputs, *(escape.node for escape in record.escapes_inside)}
            wanted |= {record.obs_node} if record.obs_node else set()
        return sources_of(self.graph, wanted)

    def _union(self, nodes: list[Node]) -> Sources:
        return NOTHING.union(*(self._sources[node] for node in nodes))

    @cached_property
    def _escaped_by(self) -> list[Sources]:
        """Item `i` holds the sources of all the values that left torch in the first `i` escapes."""
        totals = [NOTHING]
        for escape in self.capture.tracer.escapes:
            totals.append(totals[-1] | self._sources[escape.node])
        return totals

    @property
    def escaped(self) -> Sources:
        return _without_early(self._escaped_by[-1])

    def _all_reads(self, site: str) -> Sources:
        record = self.capture.sites[site]
        nodes = [*record.inputs, *(escape.node for escape in record.escapes_inside)]
        read = self._union(nodes) | self._escaped_by[record.escapes_before]
        return read - {Source("site", site)}

    def reads(self, site: str) -> Sources:
        """What a site's mechanism is computed from."""
        return _without_early(self._all_reads(site))

    def early_reads(self, site: str) -> frozenset[str]:
        """The arguments that a site's mechanism takes as they were passed to the model."""
        return frozenset(s.name for s in self._all_reads(site) if s.origin == "early")

    def observed_from(self, site: str) -> Sources:
        """What a site's `obs=` is computed from."""
        node = self.capture.sites[site].obs_node
        sources = _without_early(self._sources[node]) if node else NOTHING
        return frozenset(source for source in sources if source.origin != "closure")

    def follows_a_branch(self, site: str) -> bool:
        before = self.capture.tracer.escapes[: self.capture.sites[site].escapes_before]
        return any(escape.steers for escape in before)

    @property
    def branched(self) -> Sources:
        """What Python has read, in the model or in a distribution, that may steer it."""
        inside = (e for record in self.capture.sites.values() for e in record.escapes_inside)
        escapes = (*self.capture.tracer.escapes, *inside)
        return _without_early(self._union([escape.node for escape in escapes if escape.steers]))

    @property
    def covariance_of_rows(self) -> Sources:
        return _without_early(self._union(self._covariances))

    def direct_source(self, use: IndexUse) -> tuple[Source, int] | None:
        """The variable or column that an index is, if it is one, and the offset between them."""
        sources = _without_early(self._sources[use.indices])
        offset = offset_from_variable(use.indices)
        return None if offset is None or len(sources) != 1 else (min(sources), offset)

    def _lookup(self, use: IndexUse) -> tuple[Source, Lookup] | None:
        if (direct := self.direct_source(use)) is None or direct[0].origin != "argument":
            return None
        source, offset = direct
        values = self.capture.arguments[source.name]
        values = values if source.column is None else values[..., source.column]
        if values.numel() != use.indices.size or (values.double() % 1).any():
            return None
        return source, Lookup(offset, use.size)

    def _is_in_range_by_support(self, use: IndexUse) -> bool:
        if (direct := self.direct_source(use)) is None or direct[0].origin != "site":
            return False
        source, offset = direct
        support = self.capture.sites[source.name].support
        if support.event_dim:
            return False
        low, high = limits(support)
        return bool(low >= offset and high < offset + use.size)

    @cached_property
    def lookups(self) -> dict[Source, Lookup]:
        """The arguments that are indices as they stand, whose values can be checked at once."""
        pairs = filter(None, map(self._lookup, self.capture.tracer.index_uses))
        return dict(reversed(list(pairs)))  # the first use of each

    @cached_property
    def _computed_uses(self) -> list[IndexUse]:
        """All other indices that might be out of range, which are checked as the model runs."""

        def is_checked(use: IndexUse) -> bool:
            lookup = self._lookup(use)
            if lookup and self.lookups[lookup[0]] == lookup[1]:
                return True
            return self._is_in_range_by_support(use)

        return [use for use in self.capture.tracer.index_uses if not is_checked(use)]

    @property
    def computed_indices(self) -> dict[Place, Sources]:
        """Where each such index is used, and what it is computed from."""
        by_place: dict[Place, Sources] = {}
        for use in self._computed_uses:
            sources = _without_early(self._sources[use.indices])
            by_place[use.place] = by_place.get(use.place, NOTHING) | sources
        return by_place

    @cached_property
    def _indices_behind(self) -> dict[Node, frozenset[Place]]:
        behind = {use.result: frozenset([use.place]) for use in self._computed_uses}
        if not behind:
            return behind
        for node in self.graph.nodes:
            places = [behind[n] for n in (node, *node.inputs) if n in behind]
            if places and node.operator != "variable":
                behind[node] = frozenset[Place]().union(*places)
        return behind

    def computed_indices_of(self, site: str) -> frozenset[Place]:
        """Those of the `computed_indices` that a site's own mechanism uses."""
        inputs = self.capture.sites[site].inputs
        return frozenset[Place]().union(*(self._indices_behind.get(n, ()) for n in inputs))
