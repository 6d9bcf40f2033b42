import numpy as np
import pytest
from nbuild.data.schema import InputSchema, TensorSpec
from nbuild.errors import NbuildError

VALUES = np.arange(6, dtype=np.float32).reshape(1, 2, 3)


def make_schema(dtype="float32"):
    return InputSchema([TensorSpec("image", (1, 2, 3), np.dtype(dtype))])


@pytest.mark.parametrize("dtype", ["float32", "float16", "int64", "uint8"])
@pytest.mark.parametrize(
    "value",
    [VALUES.astype(float), np.asfortranarray(VALUES), VALUES.astype(">f4"), VALUES.tolist()],
)
def test_lossless_conversion_is_accepted(value, dtype):
    assert (
        make_schema(dtype).convert_sample({"image": value})["image"].tobytes()
        == VALUES.astype(dtype).tobytes()
    )


@pytest.mark.parametrize(
    ("dtype", "value", "message"),
    [
        ("float32", {"imgae": VALUES}, "Did you mean 'image'"),
        ("float32", {}, "missing a value for the input 'image'"),
        ("float32", {"image": VALUES[0]}, r"shape \[1, 2, 3\], not \[2, 3\]"),
        ("float32", {"image": VALUES.T}, "transpose it"),
        ("float32", {"image": VALUES.astype(float) * 1e300}, "cannot represent"),
        ("float32", {"image": VALUES + 1j}, "real numbers"),
        ("int64", {"image": VALUES + 0.5}, "cannot represent"),
        ("uint8", {"image": -VALUES.astype(int)}, "cannot represent"),
        ("float32", VALUES, "dictionary"),
    ],
)
def test_invalid_input_is_rejected(dtype, value, message):
    with pytest.raises(NbuildError, match=message):
        make_schema(dtype).convert_sample(value)


@pytest.mark.parametrize("combine", [np.stack, np.concatenate])
def test_samples_are_split_along_first_axis(combine):
    samples = make_schema().convert_samples({"image": combine([VALUES, -VALUES])})
    np.testing.assert_array_equal([entry["image"] for entry in samples], [VALUES, -VALUES])
