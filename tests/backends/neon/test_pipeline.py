"""Algorithm selection and IR dumps. These tests compile nothing."""

import io
import re

import pytest
from nbuild.backends.neon.settings import NeonSettings
from nbuild.backends.neon.transforms.algorithms import ALGORITHMS
from nbuild.ir import ops
from nbuild.ir.dtypes import F16, F32, I8
from nbuild.ir.instrumentation import dump_ir
from nbuild.target import load_target
from support import harness
from support.neon import add_conv, force_cascades, force_direct, make_batch

SAME_3X3 = ops.Window((3, 3), (1, 1), (1, 1), (1, 1))


@pytest.mark.parametrize(
    ("dtype", "channel_count", "expected"),
    [
        (F32, 4, {"propose_direct"}),
        (I8, 16, {"propose_direct", "propose_winograd"}),
        (F32, 512, {"propose_direct", "propose_split_k"}),  # Winograd needs `fast_math`
        (F16, 512, {"propose_split_k"}),  # one kernel would sum too many terms
    ],
)
def test_algorithms_propose_only_valid_candidates(dtype, channel_count, expected):
    batch = make_batch("rpi5")
    add_conv(batch, batch.input((1, 8, 8, channel_count), dtype), 16, SAME_3X3, (8, 8))
    (conv,) = batch.ops
    settings = NeonSettings(
        load_target("rpi5"), backend_id="neon", total_weight_bytes=0, checks_overflow=False
    )
    assert {propose.__name__ for propose in ALGORITHMS if list(propose(conv, settings))} == expected


def test_ir_dump_shows_kernels_and_tiles():
    batch = make_batch("rpi5")
    y = add_conv(batch, batch.input((1, 64, 64, 4)), 8, SAME_3X3, (64, 64))
    batch.expect("cascade", add_conv(batch, y, 8, SAME_3X3, (64, 64), groups=8))
    batch.expect("loop nest", batch.softmax(batch.input((3, 40)), 1))
    stream = io.StringIO()
    with force_direct(), force_cascades(), dump_ir(stream):
        harness.lower_graph(batch.whole(), "rpi5", ["neon"])
    cascade = r"cascade\(.*kernels=\[conv3x3 f32 tile \d+x8, depthwise3x3 f32 tile \d+x\d\]"
    assert re.search(cascade, stream.getvalue())
    assert re.search(r"loop_nest\(.*kernel=softmax f32 tile 1x40, schedule=", stream.getvalue())
