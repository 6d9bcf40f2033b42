import pytest
from support.tools import require_program

from deploy import bundles


@pytest.fixture(scope="session")
def linux_bundle(tmp_path_factory):
    return bundles.build_offset_bundle(tmp_path_factory.mktemp("linux"))


@pytest.fixture(scope="session")
def pi_bundle(tmp_path_factory):
    return bundles.build_offset_bundle(tmp_path_factory.mktemp("pi"), "rpi3-baremetal")


@pytest.fixture(scope="session")
def virt_bundle(tmp_path_factory):
    return bundles.build_offset_bundle(tmp_path_factory.mktemp("virt"), "qemu-virt")


@pytest.fixture
def mtools():
    require_program("mcopy", package="mtools")
