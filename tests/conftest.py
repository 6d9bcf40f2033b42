import os

import pytest

# Before any test imports ONNX Runtime, which would otherwise report each model to its maker.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["NBUILD_VERIFY_IR"] = "1"


@pytest.fixture
def work_dir(tmp_path, monkeypatch):
    """An empty folder, which is the current one."""
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture(scope="session")
def conv_bundle(tmp_path_factory):
    """Do not change it."""
    import nbuild
    from support.commands import write_conv_model

    folder = tmp_path_factory.mktemp("layers")
    return nbuild.build(write_conv_model(folder / "net.onnx"), "aarch64", folder / "out")


def pytest_collectstart():
    from support.small_models import seed_generator

    seed_generator(0)


@pytest.fixture(autouse=True)
def seed_arrays():
    from support.small_models import seed_generator

    seed_generator(1)
