"""Einsum, as a left-to-right sequence of pairwise contractions.

Before each contraction, an operand is summed over the labels that nothing later uses. The shared
labels that are still needed become batch axes of a matrix multiplication, and the other shared
labels its inner axis.
"""

import math
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from nbuild.frontend.common.axes import squeeze_axes
from nbuild.frontend.onnx.limits import MAX_RANK
from nbuild.frontend.onnx.node import OnnxNode
from nbuild.frontend.onnx.registry import register
from nbuild.ir.builder import Builder
from nbuild.ir.dims import Extent, is_static
from nbuild.ir.expr import Expr
from nbuild.ir.tensor import View

_SUBSCRIPT = re.compile(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*")


class _LabeledView(NamedTuple):
    view: View
    labels: list[str]  # a distinct label for each axis

    def align_axes(self, labels: Sequence[str]) -> View:
        """Order the axes as `labels`, with length one for those that are absent."""
        order = [self.labels.index(each) if each in self.labels else -1 for each in labels]
        return self.view.unsqueeze(-1).permute(order)


@register("Einsum", in_float32=True)
def translate_einsum(node: OnnxNode, first: View, *others: View) -> View:
    builder, inputs, equation = node.builder, (first, *others), node["equation"]
    input_labels, output_labels = _parse_equation(equation, [x.rank for x in inputs])
    lengths = _find_label_lengths(builder, inputs, input_labels)
    operands = [_label_axes(x, each, lengths) for x, each in zip(inputs, input_labels, strict=True)]
    if len(set(output_labels)) != len(output_labels) or set(output_labels) - set(lengths):
        raise ValueError(
            f"the output labels of equation must be distinct and occur in an input; "
            f"got {equation!r:.80}"
        )
    if len(lengths) > MAX_RANK:
        raise ValueError(f"equation has {len(lengths)} labels, and the limit is {MAX_RANK}")
    result = operands.pop(0)
    while operands:
        right = operands.pop(0)
        live = {*output_labels, *(label for each in operands for label in each.labels)}
        left = _sum_dead_labels(builder, result, {*live, *right.labels})
        right = _sum_dead_labels(builder, right, {*live, *left.labels})
        result = _contract_pair(builder, left, right, live)
    return _sum_dead_labels(builder, result, output_labels).align_axes(output_labels)


def _parse_equation(equation: str, ranks: Sequence[int]) -> tuple[list[list[str]], list[str]]:
    """Return the labels of each input and of the output. An ellipsis expands to ..., "1", "0"."""
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    subscripts = inputs.split(",")
    if len(subscripts) != len(ranks) or not all(map(_SUBSCRIPT.fullmatch, (*subscripts, output))):
        raise ValueError(
            f"equation must have {len(ranks)} input subscripts, of letters and at most one "
            f"ellipsis each; got {equation!r:.80}"
        )

    def expand_subscript(subscript: str, ellipsis_rank: int) -> list[str]:
        prefix, ellipsis, suffix = subscript.partition("...")
        return [*prefix, *map(str, reversed(range(ellipsis_rank if ellipsis else 0))), *suffix]

    ellipsis_ranks = [
        rank - len(each.replace("...", "")) for each, rank in zip(subscripts, ranks, strict=True)
    ]
    input_labels = list(map(expand_subscript, subscripts, ellipsis_ranks))
    if list(map(len, input_labels)) != list(ranks):
        raise ValueError(f"equation must match the input ranks {list(ranks)}; got {equation!r:.80}")
    if not arrow:
        unique = (x for x, count in Counter(inputs).items() if x.isalpha() and count == 1)
        output = "..." + "".join(sorted(unique))
    return input_labels, expand_subscript(output, max(ellipsis_ranks))


def _find_label_lengths(
    builder: Builder, inputs: Sequence[View], input_labels: Sequence[Sequence[str]]
) -> dict[str, Extent]:
    lengths: dict[str, Extent] = {}
    for x, labels in zip(inputs, input_labels, strict=True):
        for label, length in zip(labels, x.shape, strict=True):
            if lengths.get(label, 1) == 1:
                lengths[label] = length
            elif length != 1:
                alternative = " or 1" * is_static([length])
                message = (
                    f"each axis with label {label!r} must have length {{}}{alternative}; got {{}}"
                )
                lengths[label] = builder.require_equal(lengths[label], length, message)
    return lengths


def _label_axes(x: View, labels: Sequence[str], lengths: Mapping[str, Extent]) -> _LabeledView:
    """Take the diagonal of repeated labels, and drop axes of length one."""
    strides: dict[str, Extent] = {}
    for label, length, stride in zip(labels, x.shape, x.strides, strict=True):
        if length != 1:
            strides[label] = strides.get(label, 0) + stride
    shape = tuple(lengths[label] for label in strides)
    return _LabeledView(View(x.tensor, shape, tuple(strides.values()), x.offset), list(strides))


def _sum_dead_labels(builder: Builder, x: _LabeledView, live: Collection[str]) -> _LabeledView:
    axes = [axis for axis, label in enumerate(x.labels) if label not in live]
    total = squeeze_axes(builder.reduce(x.view, "add", axes), axes)
    return _LabeledView(total, [label for label in x.labels if label in live])


def _contract_pair(
    builder: Builder, a: _LabeledView, b: _LabeledView, live: Collection[str]
) -> _LabeledView:
    rows = [x for x in a.labels if x not in b.labels]
    columns = [x for x in b.labels if x not in a.labels]
    batch = [x for x in a.labels if x in b.labels and x in live]
    inner = [x for x in a.labels if x in b.labels and x not in live]
    labels = [*batch, *rows, *columns]
    if not inner:
        return _LabeledView(
            builder.map(Expr.__mul__, a.align_axes(labels), b.align_axes(labels)), labels
        )
    lengths = dict(zip(a.labels + b.labels, a.view.shape + b.view.shape, strict=True))

    def reshape_to_matrices(x: _LabeledView, rows: list[str], columns: list[str]) -> View:
        groups = [*([each] for each in batch), rows, columns]
        shape = [math.prod(lengths[label] for label in group) for group in groups]
        return builder.reshape(x.align_axes([*batch, *rows, *columns]), shape)

    result = builder.matmul(
        reshape_to_matrices(a, rows, inner), reshape_to_matrices(b, inner, columns)
    )
    return _LabeledView(builder.reshape(result, [lengths[label] for label in labels]), labels)
