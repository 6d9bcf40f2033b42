"""Writes smoother.onnx: a moving average over 8 samples, which takes 4 samples at a time.

Like most streaming models, it outputs its state, and takes that state as an input of the next run.
"""

import onnx

MODEL = """
<ir_version: 9, opset_import: ["" : 20]>
smoother (float[1, 1, 4] samples, float[1, 1, 7] past)
      => (float[1, 1, 4] smooth, float[1, 1, 7] next_past)
<int64[1] start = {4}, int64[1] end = {11}, int64[1] axis = {2}>
{
    window = Concat <axis = 2> (past, samples)
    smooth = AveragePool <kernel_shape = [8]> (window)
    next_past = Slice (window, start, end, axis)
}
"""

onnx.save(onnx.parser.parse_model(MODEL), "smoother.onnx")
