"""A batch of layers with dynamic axes, which one session runs at several sizes."""

from contextlib import ExitStack

from nbuild.ir.dims import collect_symbols, evaluate_extent, is_static, make_dim
from nbuild.ir.dtypes import F32
from nbuild.ir.shapes import get_max_shape
from nbuild.ir.tensor import Tensor
from nbuild.lowering.program import RunStep

from support import harness
from support.batch import Batch


def _is_input_extent(extent):
    """Whether it is an integer or exactly one symbol."""
    symbols = collect_symbols([extent])
    return all(extent == make_dim(each.name, each.low, each.high) for each in symbols)


def _slice_to_shape(view, shape):
    for axis, extent in enumerate(shape):
        view = view.slice(axis, 0, extent)
    return view


class DynamicBatch(Batch):
    """An axis of `input` may be the result of `make_dim`. Each run draws new values."""

    def __init__(self, seed=0):
        super().__init__(seed)
        self._generators = {}

    def input(self, shape, dtype=F32, layout="dense"):
        if is_static(shape):
            return super().input(shape, dtype, layout)
        if not all(map(_is_input_extent, shape)):
            return _slice_to_shape(super().input(get_max_shape(shape), dtype, layout), shape)
        if layout in ("transposed", "flipped", "repeated") or (
            layout == "sliced" and is_static(shape[-1:])
        ):
            return super().input(shape, dtype, layout)
        return self.add_generated_input(shape, dtype, lambda shape: self.random(shape, dtype))

    def weights(self, shape, dtype=F32):
        return _slice_to_shape(super().weights(get_max_shape(shape), dtype), shape)

    def add_generated_input(self, shape, dtype, generate):
        """`generate` returns the values for a run-time shape."""
        tensor = Tensor(f"x{len(self.feed)}", tuple(shape), dtype)
        self.feed[tensor.name], self._generators[tensor] = None, generate
        self._inputs.append(tensor)
        return tensor.view()

    def make_feed(self, sizes):
        """`sizes` holds the extent of each dynamic axis, by name."""
        feed = dict(self.feed)
        for tensor, generate in self._generators.items():
            values = {symbol: sizes[symbol.name] for symbol in collect_symbols(tensor.shape)}
            shape = [evaluate_extent(extent, values) for extent in tensor.shape]
            feed[tensor.name] = generate(shape).astype(tensor.dtype)
        return feed

    def build_and_check(self, target, directory, runs, *patches, backend="neon", **options):
        """Compare each layer with the IR interpreter at the sizes of each of `runs`.

        Return the stages' names, each as `BACKEND:NAME`.
        """
        feeds = [self.make_feed(sizes) for sizes in runs]
        with ExitStack() as stack:
            for patch in patches:
                stack.enter_context(patch)
            program = harness.lower_graph(self.whole(), target, [backend], **options)
            results = harness.Library(program, directory).run_all(feeds)
        for sizes, self.feed, outputs in zip(runs, feeds, results, strict=True):
            try:
                self.check(outputs)
            except AssertionError as error:
                raise AssertionError(f"at {sizes}: {error}") from None
        steps = (step for step in program.plans[0].steps if isinstance(step, RunStep))
        return [
            f"{step.backend.id}:{step.stage.code.name}"
            for step in steps
            if not step.stage.is_outlier_fallback
        ]
