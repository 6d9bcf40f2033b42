"""Writes a lowered program as a self-contained directory of C sources."""

from nbuild.data.tolerance import OutputCheck
from nbuild.emit.names import check_bundle_name
from nbuild.emit.selftest import SelfTest
from nbuild.emit.sources import BundleSources, write_sources

__all__ = ["BundleSources", "OutputCheck", "SelfTest", "check_bundle_name", "write_sources"]
