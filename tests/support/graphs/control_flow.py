"""Recipes for If, Loop, Scan and recurrent layers."""

import numpy as np
from onnx import ValueInfoProto, helper


def _make_subgraph(graph, inputs, steps, outputs):
    """Each step is (result, operator, *operands). Local names are replaced with unique ones."""
    unique_names = {name: graph.make_name() for name in (*inputs, *(step[0] for step in steps))}
    nodes = [
        helper.make_node(
            operator, [unique_names.get(x, x) for x in operands], [unique_names[result]]
        )
        for result, operator, *operands in steps
    ]
    input_infos = [
        helper.make_tensor_value_info(
            unique_names[name],
            helper.np_dtype_to_tensor_dtype(np.asarray(example).dtype),
            [None] * np.ndim(example),
        )
        for name, example in inputs.items()
    ]
    return helper.make_graph(
        nodes, "body", input_infos, [ValueInfoProto(name=unique_names[x]) for x in outputs]
    )


def add_if(graph, x):
    factor = graph.add_constant(graph.draw_normal(*x.shape[-1:]))
    then_branch = _make_subgraph(
        graph, {}, [("a", "Mul", x.name, factor.name), ("b", "Tanh", "a")], ["b"]
    )
    else_branch = _make_subgraph(
        graph, {}, [("a", graph.choose("Identity", "Relu"), x.name)], ["a"]
    )
    condition = graph.choose(graph.add_input, graph.add_input, graph.add_constant)(
        np.array(graph.draw_bool(0.5))
    )
    return graph.add(
        "If", condition, captures=[x, factor], then_branch=then_branch, else_branch=else_branch
    )


def add_loop(graph, x):
    """The two loop-carried values swap in each iteration."""
    graph.require(1 <= x.rank <= 4)
    weights = graph.add_constant(
        graph.draw_normal(x.shape[-1], x.shape[-1], std=x.shape[-1] ** -0.5)
    )
    steps = [
        ("mixed", "MatMul", "a", weights.name),
        ("sum", "Add", "mixed", graph.choose("b", x.name)),
        ("new", "Tanh", "sum"),
        ("old", "Identity", "a"),
        ("row", "Neg", graph.choose("new", "mixed", "b")),
        ("next_condition", "Identity", "condition"),
    ]
    inputs = {"i": 0, "condition": True, "a": x.array, "b": x.array}
    has_scan_output = graph.draw_bool(0.5)
    body = _make_subgraph(
        graph, inputs, steps, ["next_condition", "new", "old", "row"][: 3 + has_scan_output]
    )
    iteration_count = (
        graph.add_constant(graph.draw_integer(1, 4))
        if has_scan_output
        else graph.add_input(np.array(graph.draw_integer(0, 4)))
    )
    results = graph.add(
        "Loop",
        iteration_count,
        True,
        x,
        x,
        outputs=2 + has_scan_output,
        captures=[x, weights],
        body=body,
    )
    graph.tensors += results[:-1]
    return results[-1]


def add_scan(graph, x):
    graph.require(graph.opset >= 11)
    axis = graph.draw_integer(0, x.rank - 1)
    row = x.array.take(0, axis)
    steps = [("sum", "Add", "state", "item"), ("new", "Sin", "sum"), ("row", "Mul", "sum", "state")]
    attributes = {
        "body": _make_subgraph(graph, {"state": row, "item": row}, steps, ["new", "row"]),
        "scan_input_axes": [axis],
        "scan_output_axes": [graph.draw_integer(0, x.rank - 1)],
        **{f"scan_{side}_directions": [graph.choose(0, 1)] for side in ("input", "output")},
    }
    last, rows = graph.add(
        "Scan", graph.draw_normal(*row.shape), x, outputs=2, num_scan_inputs=1, **attributes
    )
    graph.tensors.append(last)
    return rows


def add_recurrent_layer(graph, x):
    graph.require(x.rank == 3)
    operator, gate_count = graph.choose(
        ("RNN", 1), ("GRU", 3), ("GRU", 3), ("LSTM", 4), ("LSTM", 4)
    )
    direction = graph.choose("forward", "reverse", "bidirectional")
    hidden_size = graph.choose(1, 3, 8, 13, 16)
    direction_count, (steps, batch, input_size) = 1 + (direction == "bidirectional"), x.shape

    def draw_optional_operand(values):
        if graph.draw_integer(0, 2) == 0:
            return None
        return graph.choose(graph.add_input, graph.add_constant)(values)

    operands = [
        graph.draw_normal(direction_count, gate_count * hidden_size, n, std=n**-0.5)
        for n in (input_size, hidden_size)
    ]
    operands += [
        graph.choose(None, graph.draw_normal(direction_count, 2 * gate_count * hidden_size))
    ]
    operands += [draw_optional_operand(graph.rng.integers(1, steps + 1, batch, np.int32))]
    operands += [
        draw_optional_operand(graph.draw_normal(direction_count, batch, hidden_size))
        for _ in range(1 + (operator == "LSTM"))
    ]
    attributes = {"direction": direction, "hidden_size": hidden_size} | graph.choose(
        {}, {}, {"clip": 0.7}
    )
    if operator == "GRU":
        attributes["linear_before_reset"] = graph.choose(0, 1)
    if operator == "LSTM" and graph.draw_bool(0.3):
        operands.append(graph.draw_normal(direction_count, 3 * hidden_size))
        attributes["input_forget"] = graph.choose(0, 1)
    outputs, *states = graph.add(
        operator, x, *operands, outputs=2 + (operator == "LSTM"), **attributes
    )
    graph.outputs += states[: graph.draw_integer(0, 2)]
    return graph.add(
        "Reshape", graph.add("Transpose", outputs, perm=[0, 2, 1, 3]), [steps, batch, -1]
    )


RECIPES = {add_recurrent_layer: 5, add_if: 0.7, add_loop: 0.7, add_scan: 0.7}
