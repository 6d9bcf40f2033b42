"""States that are updated in their own buffer, against ONNX Runtime with the state fed back."""

import re

import numpy as np
import onnx
import onnxruntime
import pytest
from nbuild.frontend.onnx.importer import convert_model
from support.harness import CallFailedError, Library, lower_graph

# The Gather of `y` comes after every update, so an index of 9 fails a run that has changed them.
MODEL = onnx.parser.parse_model("""
<ir_version: 10, opset_import: ["" : 21, "com.microsoft" : 1]>
net (float[1, 2, n, 8] x, bool keep, int64[1] slot, int64 index, int32[1] last, int32 total,
     float[1, 2, p, 8] appended, float[1, 2, q, 8] merged, float[1, 2, 5, 8] ring,
     float[1, 2, 3, 8] window, float[1, 2, 5, 8] reread,
     float[1, 2, r, 8] keys, float[1, 2, r, 8] values)
 => (float[a, b, c] y, float[1, 2, ?, 8] next_appended, float[1, 2, ?, 8] next_merged,
     float[1, 2, 5, 8] next_ring, float[1, 2, 3, 8] next_window, float[1, 2, 5, 8] next_reread,
     float[1, 2, ?, 8] next_keys, float[1, 2, ?, 8] next_values)
<int64 time_axis = {2},
 int64[1] zero = {0}, int64[1] one = {1}, int64[1] two = {2}, int64[1] end = {99},
 int64[4] row_shape = {1, 2, 1, 8}, int64[3] tokens_shape = {1, -1, 16},
 int64[4] heads_shape = {1, -1, 2, 8}> {
    activation = Tanh(x)
    next_appended = Concat<axis = 2>(appended, activation)
    history = CumSum(merged, time_axis)
    next_merged = If(keep) <
        then_branch = a () => (grown) { grown = Concat<axis = 2>(merged, x) },
        else_branch = b () => (fresh) { fresh = Neg(x) }>
    row = Slice(x, zero, one, two)
    slots = Expand(slot, row_shape)
    next_ring = ScatterElements<axis = 2, reduction = "add">(ring, slots, row)
    newer = Slice(window, one, end, two)
    next_window = Concat<axis = 2>(newer, row)
    next_reread = ScatterElements<axis = 2>(reread, slots, row)
    change = Sub(next_reread, reread)
    by_token = Transpose<perm = [0, 2, 1, 3]>(x)
    tokens = Reshape(by_token, tokens_shape)
    attended, next_keys, next_values =
        com.microsoft.GroupQueryAttention<num_heads = 2, kv_num_heads = 2>(
            tokens, tokens, tokens, keys, values, last, total)
    heads = Reshape(attended, heads_shape)
    context = Transpose<perm = [0, 2, 1, 3]>(heads)
    rows = Concat<axis = 2>(
        appended, next_appended, next_ring, next_window, change, context, history)
    y = Gather(rows, index)
}""")
BOUNDS = {"n": (1, 3), "p": (0, 9), "q": (0, 9), "r": (0, 9)}
STATE = {output.name: output.name.removeprefix("next_") for output in MODEL.graph.output[1:]}
# The token count, `keep`, the first token's position in the keys, and `index`.
RUNS = [
    (2, True, 0, 0),
    (1, True, 2, 0),
    (3, False, 1, 9),  # fails after it has overwritten every state
    (1, True, 3, 0),
    (1, False, 4, 0),  # replaces `merged`
    (3, True, 5, 0),
    (2, True, 8, 0),  # passes the bound of `appended`
    (1, True, 8, 0),
]


def make_feed(run_index, token_count, keep, position, index):
    total = position + token_count
    return {
        "x": np.random.default_rng(run_index).normal(size=(1, 2, token_count, 8)).astype("f4"),
        "keep": np.array(keep),
        "slot": np.int64([run_index % 3]),
        "index": np.array(index, np.int64),
        "last": np.int32([total - 1]),
        "total": np.array(total, np.int32),
    }


@pytest.mark.parametrize(("target", "backend"), [("host", "ref"), ("rpi5", "neon")])
def test_states_match_the_reference_and_survive_failed_runs(target, backend, tmp_path):
    graph = convert_model(MODEL, dims=BOUNDS, max_extent=12)
    program = lower_graph(graph, target, [backend], state=STATE)
    copied = {state.input.name for state in program.states if not state.storage}
    assert copied == {"window", "reread"}

    feeds = [make_feed(index, *run) for index, run in enumerate(RUNS)]
    results = Library(program, tmp_path).try_run_all(feeds)
    assert [i for i, x in enumerate(results) if isinstance(x, CallFailedError)] == [2, 6]
    reference = onnxruntime.InferenceSession(MODEL.SerializeToString())
    lengths = dict.fromkeys(STATE.values(), 0) | {"ring": 5, "window": 3, "reread": 5}
    state = {name: np.zeros((1, 2, length, 8), "f4") for name, length in lengths.items()}
    for feed, result in zip(feeds, results, strict=True):
        if not isinstance(result, CallFailedError):
            expected, *next_state = reference.run(None, feed | state)
            np.testing.assert_allclose(result["y"], expected, 1e-4, 1e-5, strict=True)
            state = dict(zip(STATE.values(), next_state, strict=True))


def make_branch(then_node, else_node):
    return (
        f"If(keep) <then_branch = a () => (u) {{ u = {then_node} }},"
        f" else_branch = b () => (v) {{ v = {else_node} }}>"
    )


APPEND = "Concat<axis = 0>(state, x)"
SCATTER = 'ScatterND<reduction = "add">(state, first, x)'
# Each computes `next` with a branch that ignores an update, or that replaces the state before one.
BRANCH_UPDATES = {
    "two_appends": f"c = {APPEND} n = Neg(x) d = Concat<axis = 0>(state, n) "
    f"next = {make_branch('Identity(c)', 'Identity(d)')}",
    "ignored_append": f"c = {APPEND} next = {make_branch('Identity(c)', 'Identity(state)')}",
    "ignored_scatter": f"c = {SCATTER} next = {make_branch('Identity(c)', 'Identity(state)')}",
    "reset_then_append": f"c = {make_branch('Identity(state)', 'Neg(x)')} "
    "next = Concat<axis = 0>(c, x)",
    "ignored_reset": f"c = {make_branch(APPEND, 'Neg(x)')} "
    f"next = {make_branch('Identity(c)', 'Identity(state)')}",
}


def test_branches_that_ignore_an_update_or_reset_the_state(tmp_path):
    def instantiate(text):
        pattern = r"\b(state|next|y|[a-dnuv])\b"
        return [
            re.sub(pattern, rf"\1_{name}", text.format(x)) for name, x in BRANCH_UPDATES.items()
        ]

    model = onnx.parser.parse_model(f"""
    <ir_version: 10, opset_import: ["" : 21]>
    net (float[1, 4] x, bool keep, int64 index, {", ".join(instantiate("float[?, 4] state"))})
     => ({", ".join(instantiate("y, next"))})
    <int64[1, 1] first = {{0}}> {{ {" ".join(instantiate("{} y = Gather(next, index)"))} }}""")
    state_names = dict(zip(instantiate("next"), instantiate("state"), strict=True))
    shapes = dict.fromkeys(state_names.values(), ((1, 6), 4))
    shapes["state_ignored_append"] = ((1, 3), 4)  # the ignored appends would pass this bound
    program = lower_graph(convert_model(model, shapes), "host", ["ref"], state=state_names)
    runs = [(True, -1), (False, 9), (True, 0), (False, -1), (False, 0), (False, -1)]
    feeds = [
        {"x": np.float32([[1, 2, 3, 4]]) + i, "keep": np.array(keep), "index": np.array(index)}
        for i, (keep, index) in enumerate(runs)
    ]
    results = Library(program, tmp_path).try_run_all(feeds)
    assert isinstance(results.pop(1), CallFailedError)
    reference = onnxruntime.InferenceSession(model.SerializeToString())
    state = dict.fromkeys(state_names.values(), np.zeros((1, 4), "f4"))
    for feed, result in zip([feeds[0], *feeds[2:]], results, strict=True):
        outputs = reference.run(None, feed | state)
        np.testing.assert_equal(list(result.values()), outputs[::2])
        state = dict(zip(state_names.values(), outputs[1::2], strict=True))
