"""An ahead-of-time compiler from ONNX to small, fast C for Arm boards.

>>> bundle = nbuild.build("model.onnx", target="rpi5")
>>> bundle.run({"x": array})
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from nbuild.errors import NbuildError
from nbuild.version import VERSION

if TYPE_CHECKING:
    from nbuild.api import build, flash, inspect, quantize, verify
    from nbuild.bundle.bundle import Bundle
    from nbuild.deploy.board import Board

__version__ = VERSION
__all__ = ["Board", "Bundle", "NbuildError", "build", "flash", "inspect", "quantize", "verify"]

# Imported on first use, so that the command line starts quickly.
_LAZY_MODULES = {
    "Board": "deploy.board",
    "Bundle": "bundle.bundle",
    "build": "api",
    "flash": "api",
    "inspect": "api",
    "quantize": "api",
    "verify": "api",
}


def __dir__() -> list[str]:
    return __all__


def __getattr__(name: str) -> Any:
    if name not in _LAZY_MODULES:
        raise AttributeError(f"module 'nbuild' has no attribute {name!r}")
    return getattr(import_module(f"nbuild.{_LAZY_MODULES[name]}"), name)
