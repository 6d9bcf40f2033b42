"""MatMul and Gemm."""

from nbuild.frontend.common.axes import broadcast_to, check_rank
from nbuild.frontend.common.elementwise import add_all, apply_scale
from nbuild.frontend.common.matmul import matmul
from nbuild.frontend.onnx.node import OnnxNode
from nbuild.frontend.onnx.registry import register
from nbuild.ir.tensor import View


@register("MatMul", in_float32=True)
def translate_matmul(node: OnnxNode, a: View, b: View) -> View:
    a, b = node.align_inputs(a, b, skipped_axis_count=2)
    return matmul(node.builder, a, b)


@register("Gemm", in_float32=True)
def translate_gemm(node: OnnxNode, a: View, b: View, c: View | None = None) -> View:
    check_rank("B", b, 2)
    a = a.move_axis(-1, -2) if node.get("transA") and a.rank > 1 else a
    b = b.move_axis(1, 0) if node.get("transB") else b
    builder, alpha, beta = node.builder, node.get("alpha", 1), node.get("beta", 1)
    product = apply_scale(builder, matmul(builder, a, b), alpha)
    if c is None or beta == 0:
        return product
    return add_all(
        builder, product, broadcast_to(builder, "C", apply_scale(builder, c, beta), product.shape)
    )
