"""`nbuild inspect` on a model: lowers it, and generates no code."""

from typing import Any

from nbuild.backends.registry import get_registry
from nbuild.driver.pipeline import Compilation
from nbuild.driver.request import BuildRequest
from nbuild.errors import NbuildError
from nbuild.frontend.base import summarize_model
from nbuild.frontend.model import DeclaredTensor


def inspect_model(request: BuildRequest) -> dict[str, Any]:
    """Return the keys of report.json that need no C compiler.

    For a model that is refused, return `refusal`, its operators and its declared tensors.
    """
    for backend in request.options.backends:
        get_registry().get(backend)  # an unknown backend is an error, not a refusal of the model
    try:
        compilation = Compilation(request)
        return compilation.describe_program(compilation.lower(), {})
    except NbuildError as error:
        refusal = str(error)
    summary = summarize_model(request.model)
    return {
        "operators": summary.operator_counts,
        "inputs": list(map(_describe_declared_tensor, summary.inputs)),
        "outputs": list(map(_describe_declared_tensor, summary.outputs)),
        "refusal": refusal,
    }


def _describe_declared_tensor(tensor: DeclaredTensor) -> dict[str, Any]:
    shape = ["..."] if tensor.shape is None else tensor.shape
    return {"name": tensor.name, "type": tensor.dtype_name, "shape": shape}
