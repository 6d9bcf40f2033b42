"""Generates seeded inputs, and selects those to which the model's outputs are sensitive."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from nbuild.data.arrays import NamedArrays
from nbuild.ir.dims import evaluate_extent
from nbuild.ir.dtypes import FLOATS, I32, I64
from nbuild.ir.graph import Graph
from nbuild.ir.ops import Gather, Map, Scatter
from nbuild.ir.shapes import get_min_shape
from nbuild.ir.tensor import Tensor
from nbuild.verification.extent_solver import Extents
from nbuild.verification.reference_runtime import ExtentExceededError, ReferenceRuntimeError
from nbuild.verification.size_planner import SizePlanner
from nbuild.verification.tolerance import compute_errors, compute_norm

# A larger input repeats a tile of this many elements, which is all that the self-test stores.
MAX_TILE_SIZE = 1 << 14

_SEARCH_BUDGET = 2e10  # in multiply-adds, over all candidates
_MIN_CANDIDATES, _MAX_CANDIDATES = 4, 64
_MIN_SAMPLES, _MAX_SAMPLES = 2, 8
_MAX_INITIAL_ERRORS = 2  # for each way to fill the integer inputs
_MAX_INITIAL_EXCESSES = 12  # of a data-dependent extent's bound
_PROBE_WEIGHT = 0.1  # of the noise that is mixed into a candidate to measure the sensitivity
_SUFFICIENT_SENSITIVITY = 0.01  # the outputs' relative change under that noise
_NEGLIGIBLE_OUTPUT = 0.005  # an RMS at which absolute tolerances begin to hide errors


@dataclass(frozen=True)
class _InputDistribution:
    amplitude: float  # of floats; below 1, also the fraction of an 8-bit range
    is_signed: bool
    smoothness: int  # the distance between independent values along a long axis
    integer_fill: int | None = None  # a model may reject 0 as a divisor, or 1 as an index
    fills_lengths: bool = False  # whether integers that may be lengths get a dynamic axis's extent


@dataclass(frozen=True)
class SeededInput:
    """For each input, a tile that repeats along every axis to fill its shape."""

    tiles: NamedArrays
    shapes: Mapping[str, tuple[int, ...]]
    distribution: _InputDistribution

    def expand_tiles(self) -> NamedArrays:
        feed = {}
        for name, tile in self.tiles.items():
            for axis, extent in enumerate(self.shapes[name]):
                tile = tile.take(np.arange(extent), axis, mode="wrap")
            feed[name] = tile
        return feed


class InputGenerator:
    def __init__(self, graph: Graph, state: Mapping[str, str]) -> None:
        """`state` maps the name of an output to that of the input that it feeds."""
        self._inputs = [tensor for tensor in graph.inputs if tensor.name not in state.values()]
        self._index_extents = _find_index_extents(graph)
        self._is_stateful = bool(state)
        self.planner = SizePlanner(graph, state)
        self._length_inputs = {
            tensor
            for tensor in self._inputs
            if self.planner.solver.symbols
            and tensor.dtype in (I32, I64)
            and len(tensor.shape) <= 1
            and tensor not in self._index_extents
        }
        affordable_count = int(_SEARCH_BUDGET / max(2 * self.planner.modest_work, 1))
        self._candidate_count = min(max(affordable_count, _MIN_CANDIDATES), _MAX_CANDIDATES)
        self._sample_count = min(max(affordable_count // 16, _MIN_SAMPLES), _MAX_SAMPLES)

    def generate_defaults(self) -> Iterator[list[SeededInput]]:
        """Yield sets of inputs to try in turn, with floats in [0, 1) and in [-1, 1)."""
        fills = [(None, True)] * bool(self._length_inputs) + [(x, False) for x in (None, 1, 0)]
        for fill, sizes in itertools.product(fills, self.planner.list_default_sizes()):
            distributions = [_InputDistribution(1, signed, 1, *fill) for signed in (False, True)]
            yield [
                self._generate_candidate(distributions[index % 2], extents, seed=index)[0]
                for index, extents in enumerate(sizes)
            ]

    def select_inputs(
        self,
        run: Callable[[NamedArrays], NamedArrays],
        accept: Callable[[NamedArrays], bool] = lambda feed: True,
        count: int | None = None,
    ) -> list[SeededInput]:
        """Return the most sensitive inputs, best first, of those that `accept` and `run` allow.

        A saturated output, such as a softmax near one-hot, would hide a defect in any layer.
        """
        if not (sizes := self.planner.list_modest_sizes()):
            raise ReferenceRuntimeError("No input shapes were found that the model accepts.")
        count, selected = count or self._sample_count, list[SeededInput]()
        errors: list[ReferenceRuntimeError] = []
        for frames in sizes:
            ranked = self._rank_candidates(frames[0], run, accept, count, errors)
            has_lengths = any(x.distribution.fills_lengths for x in ranked)
            if ranked and (has_lengths or not selected):
                selected = self._make_frames(ranked, frames) if self._is_stateful else ranked
            # Full lengths may stay within the data-dependent bounds at a smaller size.
            is_limited = self._length_inputs and ExtentExceededError in map(type, errors)
            if selected and (has_lengths or not is_limited):
                break
        if not selected:
            errors.append(ReferenceRuntimeError("No generated input fits the fp16 layers."))
            raise errors[0]
        return selected

    def resize_input(self, example: SeededInput, extents: Extents, seed: int) -> SeededInput:
        """Return a new input from the distribution of `example`."""
        return self._generate_candidate(example.distribution, extents, seed)[0]

    def _make_frames(self, ranked: list[SeededInput], frames: list[Extents]) -> list[SeededInput]:
        return [
            example if extents == frames[0] else self.resize_input(example, extents, seed)
            for seed, (example, extents) in enumerate(zip(itertools.cycle(ranked), frames))
        ]

    def _rank_candidates(
        self,
        extents: Extents,
        run: Callable[[NamedArrays], NamedArrays],
        accept: Callable[[NamedArrays], bool],
        count: int,
        errors: list[ReferenceRuntimeError],
    ) -> list[SeededInput]:
        """Return at most `count` inputs of one size, and append the reference's errors."""
        scored_candidates: list[tuple[float, SeededInput]] = []
        error_counts = Counter[object]()
        for index, distribution in enumerate(_list_distributions(bool(self._length_inputs))):
            fill = distribution.integer_fill, distribution.fills_lengths
            if not scored_candidates and (
                error_counts[fill] >= _MAX_INITIAL_ERRORS
                or error_counts[ExtentExceededError] >= _MAX_INITIAL_EXCESSES
            ):
                continue
            candidate, probe = self._generate_candidate(distribution, extents, seed=index)
            feed = candidate.expand_tiles()
            try:
                if not accept(feed):
                    continue
                sensitivity = _measure_sensitivity(run(feed), run(probe.expand_tiles()))
            except ReferenceRuntimeError as error:
                errors.append(error)
                error_counts[type(error) if isinstance(error, ExtentExceededError) else fill] += 1
                continue
            scored_candidates.append((min(sensitivity, _SUFFICIENT_SENSITIVITY), candidate))
            sufficient_count = sum(
                score == _SUFFICIENT_SENSITIVITY for score, _ in scored_candidates
            )
            if sufficient_count >= count or len(scored_candidates) >= self._candidate_count:
                break
        scored_candidates.sort(key=lambda item: -item[0])
        return [candidate for _, candidate in scored_candidates[:count]]

    def _generate_candidate(
        self, distribution: _InputDistribution, extents: Extents, seed: int
    ) -> tuple[SeededInput, SeededInput]:
        """Return an input, and a slightly different one to probe the outputs' sensitivity."""
        random = np.random.default_rng(seed)
        tiles, probes, shapes = {}, {}, {}
        for tensor in self._inputs:
            shapes[tensor.name] = tuple(int(evaluate_extent(x, extents)) for x in tensor.shape)
            shape = _choose_tile_shape(shapes[tensor.name])
            pattern = _draw_noise(random, shape, distribution.smoothness)
            mixed = pattern + _PROBE_WEIGHT * (random.random(shape) - pattern)
            tiles[tensor.name] = self._scale_pattern(pattern, tensor, distribution)
            probes[tensor.name] = self._scale_pattern(mixed, tensor, distribution)
            if distribution.fills_lengths and tensor in self._length_inputs:
                length = extents[self.planner.solver.symbols[-1]]  # of the widest range
                tiles[tensor.name] = probes[tensor.name] = np.full(shape, length, tensor.dtype)
        return SeededInput(tiles, shapes, distribution), SeededInput(probes, shapes, distribution)

    def _scale_pattern(
        self, pattern: np.ndarray, tensor: Tensor, distribution: _InputDistribution
    ) -> np.ndarray:
        """Map `pattern`, in [0, 1), to values of `tensor`."""
        if tensor.dtype in FLOATS:
            values = distribution.amplitude * (
                2 * pattern - 1 if distribution.is_signed else pattern
            )
        elif distribution.integer_fill is not None:
            values = np.full(pattern.shape, distribution.integer_fill)
        elif tensor.dtype in (np.int8, np.uint8) and tensor not in self._index_extents:
            contrast = min(distribution.amplitude, 1)
            offset = 0.5 if distribution.is_signed else 0.75 - contrast / 4
            values = np.floor(256 * (offset + contrast * (pattern - 0.5)))
            values += np.iinfo(tensor.dtype).min
        else:
            extent = min(self._index_extents.get(tensor, 2), 1 << (8 * tensor.dtype.itemsize - 1))
            values = np.floor(pattern * extent)
        return np.asarray(values).astype(tensor.dtype)


def _list_distributions(has_lengths: bool) -> list[_InputDistribution]:
    """Return the candidates' distributions, in order of preference."""

    def list_variants(*amplitudes: float) -> list[_InputDistribution]:
        variants = itertools.product(amplitudes, (1, 8, 3), (False, True))
        return [
            _InputDistribution(amplitude, signed, smooth) for amplitude, smooth, signed in variants
        ]

    common = list_variants(1, 255, 1 / 4, 16)
    extreme = list_variants(2.0**-8, 2.0**15, 2.0**-16)[::3]
    fills = [_InputDistribution(1, False, 1, integer_fill) for integer_fill in (1, 0)]
    # Two of three candidates have full lengths: a length of 0 or 1 masks nearly all of a sequence.
    random = [
        replace(distribution, fills_lengths=has_lengths and index % 3 < 2)
        for index, distribution in enumerate([*common, *extreme, *common])
    ]
    return [*random, *fills, _InputDistribution(0, False, 1, 0)]


def _measure_sensitivity(outputs: NamedArrays, probe_outputs: NamedArrays) -> float:
    """Return the mean relative change of the outputs. One that is not finite counts as none."""
    changes = []
    for name, value in outputs.items():
        if not value.size:
            changes.append(0.0)
        elif value.shape != probe_outputs[name].shape:
            changes.append(_SUFFICIENT_SENSITIVITY)
        else:
            change = compute_norm(compute_errors(probe_outputs[name], value))
            negligible_norm = _NEGLIGIBLE_OUTPUT * math.sqrt(value.size)
            ratio = change / (compute_norm(value.astype(np.float64)) + negligible_norm)
            changes.append(min(ratio, _SUFFICIENT_SENSITIVITY) if math.isfinite(ratio) else 0)
    return round(float(np.mean(changes)), 12) if changes else 0


def _choose_tile_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Shorten the longest axes to a prime extent, so that kernel strides do not alias it."""
    tile = list(shape)
    while math.prod(tile) > MAX_TILE_SIZE:
        axis = tile.index(max(tile))
        extents = range(min(tile[axis] * 7 // 8, MAX_TILE_SIZE), 0, -1)
        tile[axis] = next(n for n in extents if all(n % k for k in range(2, math.isqrt(n) + 1)))
    return tuple(tile)


def _draw_noise(random: np.random.Generator, shape: tuple[int, ...], smoothness: int) -> np.ndarray:
    """Return noise in [0, 1), interpolated between every `smoothness`-th value of long axes."""
    noise = np.asarray(random.random(shape))
    for axis, extent in enumerate(shape):
        if 1 < smoothness < extent // 2:
            lower, remainder = np.divmod(np.arange(extent), smoothness)
            weight = (remainder / smoothness).reshape(-1, *[1] * (len(shape) - axis - 1))
            noise = noise.take(lower, axis) * (1 - weight) + noise.take(lower + 1, axis) * weight
    return noise


def _find_index_extents(graph: Graph) -> dict[Tensor, int]:
    """For each input that indexes the rows of a table, return the least row count."""
    origins = defaultdict(set, {tensor: {tensor} for tensor in graph.inputs})
    extents: dict[Tensor, int] = {}
    for op in graph.walk_ops():
        if isinstance(op, Map) and all(node.op in ("arg", "cast") for node in op.expr.list_nodes()):
            origins[op.output.tensor].update(*(origins[view.tensor] for view in op.inputs))
        elif isinstance(op, Gather | Scatter):
            table = op.inputs[0] if isinstance(op, Gather) else op.output
            rows = max(get_min_shape(table.shape)[-1], 1)
            for tensor in origins[op.inputs[1].tensor]:
                extents[tensor] = min(extents.get(tensor, rows), rows)
    return extents
