"""Writes the generated part of docs/operators.md. With --check, fails if it is out of date."""

import sys
from collections import defaultdict
from pathlib import Path

import onnx
from nbuild.backends.registry import get_registry
from nbuild.frontend.common.constants import MAX_TABLE_ELEMENTS
from nbuild.frontend.onnx import limits, model_checks, operators  # noqa: F401 (it registers the handlers)
from nbuild.frontend.onnx.registry import HANDLERS
from nbuild.ir.tensor import MAX_TENSOR_BYTES

DOCUMENT_PATH = Path(__file__).parents[1] / "docs/operators.md"
MARKER = "<!-- `make operator-table` generates the rest of this page. -->"
MICROSOFT_PREFIX = "com.microsoft."


def format_table(*rows: tuple[str, str]) -> str:
    header, *body = (f"| {' | '.join(row)} |" for row in rows)
    return "\n".join([header, "|---|---|", *body])


def format_limits() -> str:
    opsets = limits.SUPPORTED_OPSETS
    table = format_table(
        ("Quantity", "Limit"),
        ("Opset", f"{opsets[0]} to {opsets[-1]}"),
        ("Model file with its external data; weights", f"{limits.MAX_MODEL_BYTES >> 30} GiB"),
        ("One tensor", f"{MAX_TENSOR_BYTES >> 30} GiB, rank {limits.MAX_RANK}"),
        ("Nodes, after inlining every function call", f"{limits.MAX_NODES:,}"),
        ("Nesting of subgraphs and functions", f"{limits.MAX_NESTING_DEPTH} levels"),
        ("Nodes in all loop iterations evaluated at build time", f"{limits.MAX_UNROLLED_NODES:,}"),
        ("A constant table, such as that of Range or DFT", f"{MAX_TABLE_ELEMENTS:,} elements"),
    )
    return f"A model that exceeds a limit is rejected before its tensors are allocated.\n\n{table}"


def format_operators(names: list[str], prefix: str = "") -> str:
    groups = defaultdict(list)
    for name in names:
        handler = HANDLERS.get(prefix + name)
        groups[handler.restriction if handler else "expanded from ONNX's function body"].append(
            name
        )
    rows = ((", ".join(group), text or "none") for text, group in sorted(groups.items()))
    return format_table(("Operators", "Restrictions"), *rows)


def format_constraints(backend_id: str) -> str:
    primitives = defaultdict(list)
    for constraint in get_registry().get(backend_id).constraints:
        primitives[constraint.reason].append(constraint.kind.__name__.lower())
    rows = ((", ".join(names), reason) for reason, names in primitives.items())
    introduction = "An op that violates one runs on the next backend; `nbuild inspect` names it."
    return f"{introduction}\n\n{format_table(('Primitive', 'Constraint'), *rows)}"


def generate_sections() -> dict[str, str]:
    standard = sorted({each.name for each in onnx.defs.get_all_schemas() if not each.domain})
    supported = [
        name for name in standard if model_checks.is_supported(onnx.NodeProto(op_type=name))
    ]
    microsoft = sorted(
        name.removeprefix(MICROSOFT_PREFIX)
        for name in HANDLERS
        if name.startswith(MICROSOFT_PREFIX)
    )
    return {
        "Limits": format_limits(),
        "The default domain": format_operators(supported),
        "Not supported": ", ".join(name for name in standard if name not in supported) + ".",
        "com.microsoft": format_operators(microsoft, MICROSOFT_PREFIX),
        "Constraints of the `neon` backend": format_constraints("neon"),
        "Constraints of the `opencl` backend": format_constraints("opencl"),
    }


def main() -> None:
    current = DOCUMENT_PATH.read_text()
    sections = (f"## {title}\n\n{text}" for title, text in generate_sections().items())
    expected = "\n\n".join([current.partition(MARKER)[0] + MARKER, *sections]) + "\n"
    if "--check" not in sys.argv:
        DOCUMENT_PATH.write_text(expected)
    elif current != expected:
        sys.exit(f"{DOCUMENT_PATH} is out of date. Run: make operator-table")


if __name__ == "__main__":
    main()
