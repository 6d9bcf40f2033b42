"""Reading model files: each encoding of a tensor, and files that are not ONNX models."""

import gzip
import io
import pickle
import zipfile

import numpy as np
import onnx
import pytest
from nbuild import NbuildError
from nbuild.frontend.base import import_model
from nbuild.frontend.onnx.importer import convert_model
from onnx import TensorProto, helper, numpy_helper
from support.small_models import make_model_from_text, random_floats

WEIGHTS = random_floats(400)
MODEL = make_model_from_text("g () => (y) { y = Identity(w) }", w=WEIGHTS).SerializeToString()


def make_zip_archive():
    with zipfile.ZipFile(stream := io.BytesIO(), "w") as archive:
        archive.writestr("data.pkl", "")
    return stream.getvalue()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "empty"),
        (MODEL[:-20], "truncated or corrupt"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "Git LFS pointer"),
        (b"\xef\xbb\xbf\r\n<!DOCTYPE html><html>", "HTML"),
        (make_zip_archive(), "zip archive"),
        (pickle.dumps({"weight": [1]}), "pickle"),
        (gzip.compress(MODEL, mtime=0), "compressed"),
        (b"\x1c\0\0\0TFL3" + bytes(40), "TensorFlow Lite"),
        (b'{"error": "not found"}', "text"),
        (numpy_helper.from_array(WEIGHTS).SerializeToString(), "corrupt"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_error_identifies_the_file_format(tmp_path, content, message):
    (tmp_path / "m.onnx").write_bytes(content)
    with pytest.raises(NbuildError, match=message):
        import_model(tmp_path / "m.onnx")


def write_external_data_model(directory, location, **entries):
    model = onnx.ModelProto.FromString(MODEL)
    (tensor,) = model.graph.initializer
    tensor.ClearField("raw_data")
    tensor.data_location = TensorProto.EXTERNAL
    for key, value in {"location": location, **entries}.items():
        tensor.external_data.add(key=key, value=str(value))
    directory.mkdir(exist_ok=True)
    (directory / "m.onnx").write_bytes(model.SerializeToString())
    return directory / "m.onnx"


def test_external_data_is_read_from_its_offset(tmp_path):
    (tmp_path / "données").mkdir()
    (tmp_path / "données/w").write_bytes(bytes(7) + WEIGHTS.tobytes() + bytes(9))
    graph = import_model(write_external_data_model(tmp_path, "données/w", offset=7)).graph
    assert np.array_equal(graph.outputs[0].array, WEIGHTS)


@pytest.mark.parametrize("location", ["../w", "link", "{directory}/w"])
def test_external_data_outside_model_directory_is_rejected(tmp_path, location):
    (tmp_path / "w").write_bytes(WEIGHTS.tobytes())
    path = write_external_data_model(tmp_path / "model", location.format(directory=tmp_path))
    (path.parent / "link").symlink_to(tmp_path / "w")
    with pytest.raises(NbuildError, match="outside the model's directory"):
        import_model(path)


@pytest.mark.parametrize("location", ["../model/w", "{directory}/model/w"])
def test_external_data_path_must_be_relative(tmp_path, location):
    path = write_external_data_model(tmp_path / "model", location.format(directory=tmp_path))
    (path.parent / "w").write_bytes(WEIGHTS.tobytes())
    with pytest.raises(NbuildError, match="needs a relative name"):
        import_model(path)


@pytest.mark.parametrize("role", ["input", "output"])
def test_name_with_nul_is_rejected(tmp_path, role):
    x, y = ("x\0z", "y") if role == "input" else ("x", "y\0z")
    inputs, outputs = ([helper.make_tensor_value_info(n, TensorProto.FLOAT, [2])] for n in (x, y))
    graph = helper.make_graph([helper.make_node("Relu", [x], [y])], "net", inputs, outputs)
    onnx.save(helper.make_model(graph), tmp_path / "m.onnx")
    with pytest.raises(NbuildError, match="NUL"):
        import_model(tmp_path / "m.onnx")


@pytest.mark.parametrize(
    ("location", "entries", "message"),
    [
        ("gone", {}, "'gone' .* is missing"),
        ("w", {"length": 1600}, "truncated"),
        ("w", {}, "corrupt"),
    ],
)
def test_missing_or_truncated_external_data_reports_error(tmp_path, location, entries, message):
    (tmp_path / "w").write_bytes(WEIGHTS[:10].tobytes())
    with pytest.raises(NbuildError, match=message):
        import_model(write_external_data_model(tmp_path, location, **entries))


@pytest.mark.parametrize(
    "data_type", ["FLOAT16", "BFLOAT16", "DOUBLE", "BOOL", "INT8", "UINT64", "INT4"]
)
def test_typed_fields_are_read(data_type):
    model = make_model_from_text("g () => (y) { y = Cast<to = 1>(w) }", opset=21)
    model.graph.initializer.append(
        helper.make_tensor("w", getattr(TensorProto, data_type), [3], [1, 0, 1])
    )
    assert convert_model(model).outputs[0].array.tolist() == [1, 0, 1]


@pytest.mark.parametrize("indices", [[1, 5], [[0, 1], [1, 2]]])
def test_sparse_tensors_are_densified(indices):
    model = make_model_from_text("g () => (y) { y = Identity(w) }")
    parts = (
        numpy_helper.from_array(np.array([7, 8]), "w"),
        numpy_helper.from_array(np.array(indices)),
    )
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, [2, 3]))
    assert convert_model(model).outputs[0].array.tolist() == [[0, 7, 0], [0, 0, 8]]
