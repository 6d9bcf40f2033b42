"""Formats parts of report.json as text."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from itertools import starmap
from typing import Any

from nbuild.cli.terminal import format_count, shorten_name
from nbuild.data.schema import format_range
from nbuild.sizes import format_bytes

Json = dict[str, Any]
LabeledValue = tuple[str, str]

_CONVERSION_OPERATORS = ("QuantizeLinear", "DequantizeLinear")  # listed only if there is no other
_MAX_SYMBOLS = 8


def format_tensor_type(tensor: Json) -> str:
    """A dynamic axis is its range."""
    bounds = zip(tensor.get("min_shape") or tensor["shape"], tensor["shape"], strict=True)
    return f"{tensor['type']}[{', '.join(starmap(format_range, bounds))}]"


def format_nodes(nodes: Iterable[Json], max_count: int = 3) -> str:
    nodes = list(nodes)
    nodes = [node for node in nodes if node["operator"] not in _CONVERSION_OPERATORS] or nodes
    names = list(
        dict.fromkeys(f"{node['operator']} {shorten_name(node['name'])}".strip() for node in nodes)
    )
    return _join_first(names, max_count)


def _join_first(names: list[str], max_count: int) -> str:
    suffix = f" and {len(names) - max_count} more" if names[max_count:] else ""
    return ", ".join(names[:max_count]) + suffix


def format_stage(stage: Json) -> tuple[str, str]:
    """Return the result of a stage, and the nodes or the tensor that it originates from."""
    if stage["kind"] == "transfer":
        return f"{stage['bytes']:,} bytes", stage["tensor"]
    if stage["kind"] == "jump":
        return f"to stage {stage['to']}", ""
    return " ".join(map(format_tensor_type, stage.get("outputs", ()))), format_nodes(stage["nodes"])


def summarize_interface(report: Json, max_states: int | None = None) -> list[LabeledValue]:
    states = report.get("states", [])
    groups = {"Input": report["inputs"], "Output": report["outputs"], "State": states[:max_states]}
    rows = [
        (label, f"{tensor['name']}  {format_tensor_type(tensor)}")
        for label, tensors in groups.items()
        for tensor in tensors
    ]
    if omitted_count := len(states) - len(groups["State"]):
        rows.append(("State", f"and {omitted_count} more: see `nbuild inspect`"))
    return rows + _summarize_symbols(report)


def _summarize_symbols(report: Json) -> list[LabeledValue]:
    """List the axes of the inputs first, and then the extents that the graph computes."""
    inputs = (*report["inputs"], *report.get("states", ()))
    axis_names = {name for tensor in inputs for name in tensor.get("axis_names", ())}
    groups: dict[str, list[str]] = {"Axes": [], "Computed": []}
    # A symbol that can be negative is an index or an operand, and not the length of an axis.
    for symbol in (each for each in report.get("symbols", ()) if each["low"] >= 0):
        text = f"{shorten_name(symbol['name'])}={format_range(symbol['low'], symbol['high'])}"
        groups["Axes" if symbol["name"] in axis_names else "Computed"].append(text)
    return [(label, _join_first(texts, _MAX_SYMBOLS)) for label, texts in groups.items() if texts]


def summarize_report(report: Json, max_lines: int | None = None) -> list[LabeledValue]:
    """`max_lines` limits the states, the fallbacks and the notes, each separately."""
    rows = summarize_interface(report, max_lines or None)
    stage_counts = Counter(stage["backend"] for stage in report["stages"] if stage["kind"] == "run")
    backends = ", ".join(
        f"{backend} ({format_count(count, 'stage')})"
        for backend, count in stage_counts.most_common()
    )
    rows.append(("Backends", backends or "none: there is nothing to compute"))
    notes = _format_notes(report, max_nodes=len(report["placement"]) if max_lines is None else 2)
    for label, lines in (("Fallback", _format_fallbacks(report)), ("Note", notes)):
        rows += [(label, line) for line in lines[:max_lines]]
        if max_lines and lines[max_lines:]:
            rows.append((label, f"and {len(lines) - max_lines} more: see `nbuild inspect`"))
    if report["precision"] == "fp16" and report["samples"] == "seeded":
        rows.append(("fp16", "ranges come from seeded inputs. Pass real ones with --sample."))
    rows += [
        ("CPU plan", f"{', '.join(plan['backends'])}, if the first plan cannot run")
        for plan in report["fallback_plans"]
    ]
    threads = format_count(report["threads"], "thread")
    bounds = ", at the upper bounds" if report.get("symbols") else ""
    rows.append(("RAM", f"{format_bytes(report['arena_bytes'])} for {threads}{bounds}"))
    rows += [
        ("Device", f"{format_bytes(byte_count)} of {memory}")
        for memory, byte_count in report["memory_bytes"].items()
        if memory != "host"
    ]
    rows.append(("Weights", format_bytes(report["weight_bytes"])))
    if "code_bytes" in report:  # only a bundle has it
        rows.append(("Code", format_bytes(report["code_bytes"])))
        rows.append(("Self-test", _format_selftest(report)))
    return rows


def _format_selftest(report: Json) -> str:
    if not report["selftest"]:
        return f"none. {report['no_selftest_reason']}"
    return f"ONNX Runtime's outputs for a {report.get('selftest_input', report['samples'])} input"


def _format_fallbacks(plan: Json) -> list[str]:
    """Return a line for each reason why a preferred backend refused operations."""
    groups = defaultdict(list)
    for decision in plan["placement"]:
        if refusals := decision["refusals"]:
            reason = " ".join(f"{refusal['backend']}: {refusal['reason']}" for refusal in refusals)
            groups[f" on {decision['backend']}", reason].append(decision)
    return _format_groups(groups, max_nodes=2)


def _format_notes(plan: Json, max_nodes: int) -> list[str]:
    """Return a line for each distinct note, such as why operations stay in fp32."""
    groups = defaultdict(list)
    for decision in plan["placement"]:
        for note in decision["notes"]:
            groups["", note].append(decision)
    return _format_groups(groups, max_nodes)


def _format_groups(groups: Mapping[tuple[str, str], list[Json]], max_nodes: int) -> list[str]:
    """Return a line for each group of placement decisions, the largest first."""
    lines = []
    for (location, reason), decisions in sorted(groups.items(), key=lambda item: -len(item[1])):
        nodes = (node for decision in decisions for node in decision["nodes"])
        names = format_nodes(nodes, max_nodes) or decisions[0]["operation"]
        lines.append(f"{format_count(len(decisions), 'operation')}{location} ({names}). {reason}")
    return lines
