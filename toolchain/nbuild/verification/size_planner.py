"""Plans the sizes of seeded inputs: modest ones for a build, and the bounds for `verify`."""

import itertools
from collections.abc import Iterable, Iterator, Mapping

from nbuild.ir.graph import Graph
from nbuild.verification.extent_solver import Extents, ExtentSolver

# In multiply-adds: a run of the self-test, one that measures fp16 ranges, and the frames that fill
# a growing state.
_MODEST_WORK, _RANGE_WORK, _FILL_WORK = 5e8, 8e9, 2e10
_MODEST_FRACTION = 0.37  # of each range, at most
_MODEST_OFFSET = 4  # above each lower bound, at least
_STATEFUL_FRAMES, _MAX_FILL_FRAMES = 16, 256


class SizePlanner:
    """A list of extents is a sequence of frames, which starts from the initial state."""

    def __init__(self, graph: Graph, state: Mapping[str, str]) -> None:
        self.solver = solver = ExtentSolver(graph, state)
        self._frame_count = _STATEFUL_FRAMES if state else 1
        self._fraction = 1.0
        if solver.symbols or solver.initial_state:
            # A state that grows must keep room for the sizes that `verify` adds.
            limit = _MODEST_FRACTION / (4 if solver.initial_state else 1)
            self._fraction = self._find_affordable_fraction(limit, _MODEST_WORK)
        self.modest_work = solver.estimate_work(self._fraction)

    def list_modest_sizes(self) -> list[list[Extents]]:
        """Return alternatives for the frames of a build, the preferred one first, if any."""
        solver, alternatives = self.solver, []
        for targets in (
            solver.interpolate_extents(self._fraction, _MODEST_OFFSET),
            solver.interpolate_extents(self._fraction / 8, min_offset=2),
            self._make_corner([False]),
        ):
            if (frames := self._plan_frames(targets)) and frames not in alternatives:
                alternatives.append(frames)
        return alternatives

    def list_default_sizes(self) -> Iterator[list[Extents]]:
        """Yield alternatives for the samples that fp16 ranges come from. Sums grow with a size."""
        modest_sizes, solver = self.list_modest_sizes(), self.solver
        modest_sizes = modest_sizes or [[solver.initial_state | self._make_corner([False])]]
        if self._frame_count > 1:
            yield from modest_sizes
            return
        if solver.symbols:
            fraction = self._find_affordable_fraction(1, _RANGE_WORK)
            if large := solver.solve(solver.interpolate_extents(fraction), {}):
                yield 2 * modest_sizes[0] + 2 * [large]
        yield from (2 * frames for frames in modest_sizes)

    def list_verification_targets(self) -> list[Extents]:
        """Return the bounds, with odd sizes before and after the largest."""
        solver = self.solver
        targets = [
            self._make_corner([False]),
            solver.interpolate_extents(0, min_offset=2),
            self._make_corner([True]),
            solver.interpolate_extents(0.59),
            self._make_corner([False, True]),
            self._make_corner([True, False]),
            solver.interpolate_extents(0.11, min_offset=6),
        ]
        return [x for index, x in enumerate(targets) if x and x not in targets[:index]]

    def list_fill_targets(self) -> list[Extents]:
        """Return further frames, which bring a state that grows to its bounds if that is cheap."""
        if not self.solver.initial_state:
            return []
        count = min(int(_FILL_WORK / max(self.modest_work, 1)), _MAX_FILL_FRAMES)
        return [self.solver.interpolate_extents(self._fraction, _MODEST_OFFSET)] * count

    def list_nearby_sizes(self, targets: Extents, state: Extents) -> Iterator[Extents]:
        """Yield the valid extents nearest to `targets`, and then others towards a modest size."""
        modest, found = self.solver.interpolate_extents(self._fraction, _MODEST_OFFSET), []
        steps = (
            targets,
            {x: n + (modest[x] > n) - (modest[x] < n) for x, n in targets.items()},
            {x: (n + modest[x]) // 2 for x, n in targets.items()},
        )
        for extents in (self.solver.solve(step, state) for step in steps):
            if extents is not None and extents not in found:
                found.append(extents)
                yield extents

    def _plan_frames(self, targets: Extents) -> list[Extents]:
        frames, state = list[Extents](), self.solver.initial_state
        while len(frames) < self._frame_count:
            if (extents := self.solver.solve(targets, state)) is None:
                break
            frames.append(extents)
            previous, state = state, self.solver.advance_state(extents)
            if any(n > max(previous.get(x, n), (3 * x.low + x.high) / 4) for x, n in state.items()):
                break
        return frames

    def _make_corner(self, is_upper: Iterable[bool]) -> Extents:
        pairs = zip(self.solver.symbols, itertools.cycle(is_upper))
        return {symbol: symbol.high if flag else symbol.low for symbol, flag in pairs}

    def _find_affordable_fraction(self, limit: float, max_work: float) -> float:
        fractions = [limit / 2**exponent for exponent in range(12)]
        affordable = (x for x in fractions if self.solver.estimate_work(x) <= max_work)
        return next(affordable, fractions[-1])
