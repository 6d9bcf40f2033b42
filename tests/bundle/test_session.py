"""`Bundle.session` keeps the tensors of --state, and `Bundle.run` refuses to drop them."""

import os
import shutil
import signal

import nbuild
import numpy as np
import pytest
from nbuild import NbuildError
from support.commands import random_normal, run_cli, write_model

MODEL = """net (float[4] x, int64[2] index, float[4] h) => (float[2] y, float[4] h2) {
    h2 = Add(h, x)  [pick] y = Gather(h2, index) }"""
INDEX = np.array([3, 0])
FRAMES = random_normal(5, 4)
EXPECTED = np.cumsum(FRAMES, axis=0)[:, INDEX]
FIRST_FRAME = {"x": FRAMES[0], "index": INDEX}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model") / "net.onnx", MODEL)


@pytest.fixture(scope="module", params=["host", "rpi4"])
def bundle(model, request):
    return nbuild.build(model, request.param, state={"h2": "h"}, selftest=False)


def test_state_persists_until_reset_and_is_per_session(bundle):
    with bundle.session() as session, bundle.session(threads=1) as other:
        for _ in range(2):
            results = [session.run({"x": x, "index": INDEX})["y"] for x in FRAMES]
            np.testing.assert_array_equal(results, EXPECTED, strict=True)
            session.reset()
        np.testing.assert_array_equal(other.run(FIRST_FRAME)["y"], EXPECTED[0])
    session.close()
    with pytest.raises(NbuildError, match="the session is closed"):
        session.run(FIRST_FRAME)


def test_failed_run_leaves_the_state_unchanged(bundle):
    with bundle.session() as session:
        session.run(FIRST_FRAME)
        for change, message in [
            ({"index": [9, 0]}, "Gather pick: an index is out of range"),
            ({"x": FRAMES}, "'x'"),
            ({"h": FRAMES[0]}, "'h' starts at zero"),
        ]:
            with pytest.raises(NbuildError, match=message):
                session.run(FIRST_FRAME | change)
        result = session.run({"x": FRAMES[1], "index": INDEX})
        np.testing.assert_array_equal(result["y"], EXPECTED[1])


def test_killed_program_is_reported(bundle):
    with bundle.session() as session:
        os.kill(session._process._process.pid, signal.SIGKILL)
        with pytest.raises(NbuildError, match="was killed: Killed"):
            session.run(FIRST_FRAME)


def test_single_frame_is_rejected_by_run_and_accepted_by_cli(bundle, tmp_path):
    with pytest.raises(NbuildError, match=r"would drop .* bundle\.session"):
        bundle.run(FIRST_FRAME)
    all_frames = {"x": FRAMES, "index": np.tile(INDEX, (len(FRAMES), 1))}
    np.testing.assert_array_equal(bundle.run(all_frames)["y"], EXPECTED)
    np.savez(tmp_path / "in.npz", **FIRST_FRAME)
    run_cli("run", bundle.path, "-i", tmp_path / "in.npz", "-o", tmp_path / "y.npy")
    np.testing.assert_array_equal(np.load(tmp_path / "y.npy"), EXPECTED[0])


def test_boards_and_bare_metal_are_refused(model):
    bare_metal = nbuild.build(model, "qemu-virt", state={"h2": "h"}, selftest=False)
    with pytest.raises(NbuildError, match=r"needs a Linux target.*run_many"):
        bare_metal.session()
    with pytest.raises(NbuildError, match=r"this machine only.*run_many"):
        bare_metal.session(on="a board")


def test_program_without_the_pipe_option_asks_for_a_rebuild(model, tmp_path):
    bundle = nbuild.build(model, "host", tmp_path / "out", state={"h2": "h"}, selftest=False)
    shutil.copy(shutil.which("ls"), bundle.program)  # it too exits with 2 on an unknown option
    with pytest.raises(NbuildError, match="predates sessions"):
        bundle.session()
