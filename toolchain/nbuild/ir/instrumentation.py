"""Checkpoints between the steps of the pipeline, for `--dump-ir` and for the verifier.

The verifier runs while the IR is dumped, or if NBUILD_VERIFY_IR is set, as it is in the tests.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TextIO

from nbuild.ir.graph import GraphRewriter
from nbuild.ir.printer import format_graph
from nbuild.ir.verifier import InvalidGraphError, verify_graph


@dataclass
class _Dump:
    stream: TextIO
    previous_text: str = ""


_dump: ContextVar[_Dump | None] = ContextVar("dump", default=None)


@contextmanager
def dump_ir(stream: TextIO) -> Iterator[None]:
    """Within the block, write the graph to `stream` after each step that changes it."""
    token = _dump.set(_Dump(stream))
    try:
        yield
    finally:
        _dump.reset(token)


def record_checkpoint(step: str, rewriter: GraphRewriter, is_block: bool = False) -> None:
    """A block is a part of a graph, and may read tensors that it does not define."""
    dump = _dump.get()
    if not (dump or os.environ.get("NBUILD_VERIFY_IR")):
        return
    graph = rewriter.to_graph()
    if dump and (text := format_graph(graph)) != dump.previous_text:
        dump.previous_text = text
        dump.stream.write(f"# after {step}{' (nested graph)' * rewriter.is_nested}\n{text}\n\n")
    try:
        verify_graph(graph, None if is_block or rewriter.is_nested else ())
    except InvalidGraphError as error:
        raise InvalidGraphError(f"invalid IR after {step}: {error}") from None
