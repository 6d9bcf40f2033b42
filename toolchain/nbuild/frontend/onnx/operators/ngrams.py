"""TfIdfVectorizer on integer tokens."""

import numpy as np

from nbuild.frontend.common.axes import extend_rank
from nbuild.frontend.onnx.node import OnnxNode
from nbuild.frontend.onnx.registry import register
from nbuild.ir.builder import Builder
from nbuild.ir.dims import get_upper_bound, maximum, require_static
from nbuild.ir.dtypes import F32, I64
from nbuild.ir.expr import Expr, call, cast
from nbuild.ir.tensor import View, constant


@register("TfIdfVectorizer", restriction="integer tokens only")
def tf_idf_vectorizer(node: OnnxNode, x: View) -> View:
    builder, pool, output_indices = node.builder, node["pool_int64s"], node["ngram_indexes"]
    tokens = builder.cast(x if x.rank == 2 else x.unsqueeze(0), I64)
    counts = constant(0, F32).broadcast((tokens.shape[0], max(output_indices) + 1))
    # The pool holds all 1-grams, then all 2-grams, and so on.
    starts, first_ngram, max_length = node["ngram_counts"], 0, get_upper_bound(tokens.shape[1])
    for n, (start, stop) in enumerate(zip(starts, [*starts[1:], len(pool)], strict=True), 1):
        ngrams = constant(np.reshape(pool[start:stop], (-1, n)), I64)
        indices = constant([output_indices[first_ngram:][: len(ngrams.array)]], I64)
        first_ngram += len(ngrams.array)
        if node["min_gram_length"] <= n <= node["max_gram_length"] and ngrams.size:
            max_step = 1
            if n > 1:
                max_step = min(node["max_skip_count"] + 1, (max_length - 1) // (n - 1))
            for step in range(1, max_step + 1):
                matches = _count_matches(builder, tokens, ngrams, step)
                counts = builder.scatter(counts, 1, indices, matches, "add")
    mode = node.get_choice("mode", "TF", "IDF", "TFIDF")
    if mode == "IDF":
        counts = builder.map(lambda v: cast(v > 0, F32), counts)
    if mode != "TF" and node.get("weights"):
        counts = builder.map(Expr.__mul__, counts, constant(node["weights"], F32))
    return counts if x.rank == 2 else counts.index(0, 0)


def _count_matches(builder: Builder, tokens: View, ngrams: View, step: int) -> View:
    """Count each of `ngrams` in each row of `tokens`, with its elements `step` apart."""
    n = require_static(ngrams.shape[1])
    is_match, start_count = constant(True), maximum(tokens.shape[1] - (n - 1) * step, 0)
    for index in range(n):
        actual = tokens.slice(1, index * step, start_count).unsqueeze(1)
        expected = extend_rank(ngrams.index(1, index), 2)
        is_match = builder.map(lambda m, a, b: m & call("eq", a, b), is_match, actual, expected)
    return builder.reduce(builder.cast(is_match, F32), "add", [2]).index(2, 0)
