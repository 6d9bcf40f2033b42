"""Adds the operators whose attributes became inputs in later opsets."""


def add_clip(graph, x, low, high):
    return (
        graph.add("Clip", x, low, high)
        if graph.opset >= 11
        else graph.add("Clip", x, min=low, max=high)
    )


def add_reduce(graph, kind, x, axes, keep=True):
    if graph.opset >= (13 if kind == "Sum" else 18):
        return graph.add(f"Reduce{kind}", x, axes, keepdims=int(keep))
    return graph.add(f"Reduce{kind}", x, axes=axes, keepdims=int(keep))


def add_split(graph, x, axis, sizes):
    if graph.opset >= 13:
        return graph.add("Split", x, sizes, axis=axis, outputs=len(sizes))
    return graph.add("Split", x, split=sizes, axis=axis, outputs=len(sizes))


def add_pad(graph, x, pads, value=0.0, mode="constant"):
    if graph.opset >= 11:
        return graph.add("Pad", x, pads, value, mode=mode)
    return graph.add("Pad", x, pads=pads, value=value, mode=mode)
