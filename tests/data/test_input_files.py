import struct
import zlib

import numpy as np
import pytest
from nbuild.data.arrays import read_npz, write_npz
from nbuild.data.images import PixelNormalization
from nbuild.data.input_files import read_inputs, read_samples
from nbuild.data.schema import InputSchema, TensorSpec
from nbuild.errors import NbuildError
from nbuild.ir.dims import make_dim
from PIL import Image

SPEC = TensorSpec("x", (1, 3, 2, 4), np.dtype("float32"))
GRAY = np.arange(8, dtype=np.uint8).reshape(2, 4) * 30
IDENTITY = PixelNormalization(scale=(1,))


def test_normalization_applies_to_image(work_dir):
    Image.new("RGB", (9, 9), (10, 20, 30)).save("a.png")
    x = read_inputs(["a.png"], [SPEC], PixelNormalization("bgr", (1, 2, 3), (1, 10, 100)))["x"]
    assert (x.shape, x[0, :, 1, 1].tolist()) == (SPEC.shape, [29, 180, 700])


@pytest.mark.parametrize("variant", ["L", "P", "RGBA", "16 bits", "rotated"])
def test_image_modes_and_exif_orientation(work_dir, variant):
    image, exif = Image.fromarray(GRAY), Image.Exif()
    if variant == "16 bits":
        image = Image.fromarray(GRAY.astype(np.uint16) * 257)
    elif variant == "rotated":
        image, exif[0x0112] = image.transpose(Image.Transpose.ROTATE_90), 6
    else:
        image = image.convert(variant)
    image.save("a.PNG", exif=exif)
    np.testing.assert_array_equal(read_inputs(["a.PNG"], [SPEC], IDENTITY)["x"], [[GRAY] * 3])


def write_png(path, samples):
    """Write 16-bit gray, gray and alpha, RGB or RGBA samples. Pillow only writes the first."""
    height, width, channel_count = samples.shape
    header = struct.pack(">IIBB3x", width, height, 16, {1: 0, 2: 4, 3: 2, 4: 6}[channel_count])
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in samples)
    content = b"\x89PNG\r\n\x1a\n"
    for chunk in (b"IHDR" + header, b"IDAT" + zlib.compress(rows), b"IEND"):
        content += struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
    path.write_bytes(content)


def write_tiff(path, samples, bit_depth=16):
    height, width, channel_count = samples.shape
    if bit_depth == 12:
        data = bytes.fromhex("".join(f"{sample:03x}" for sample in samples.flat))
    else:
        data = samples.astype("<u2").tobytes()
    tags = {256: width, 257: height, 258: bit_depth, 262: 2 if channel_count == 3 else 1, 273: 8}
    tags |= {277: channel_count, 278: height, 279: len(data)}
    entries = b"".join(struct.pack("<HHII", tag, 3, 1, value) for tag, value in tags.items())
    directory = struct.pack("<H", len(tags)) + entries + bytes(4)
    path.write_bytes(b"II*\0" + struct.pack("<I", 8 + len(data)) + data + directory)


def write_ppm(path, samples, maximum=65535):
    height, width, channel_count = samples.shape
    header = f"P{6 if channel_count == 3 else 5} {width} {height} {maximum}\n"
    path.write_bytes(header.encode() + samples.astype(">u2").tobytes())


def make_samples(bit_depth, channel_count, gray=GRAY):
    samples = np.dstack([np.ceil(gray / 255 * (2**bit_depth - 1)).astype(int)] * channel_count)
    if channel_count in (2, 4):
        samples[..., -1] = 65535  # opaque
    return samples


def read_gray(path):
    return read_inputs([str(path)], [SPEC], IDENTITY)["x"][0, 0]


@pytest.mark.parametrize(
    ("name", "write", "channel_count"),
    [
        *(("a.png", write_png, count) for count in (1, 2, 3, 4)),
        *(("a.tif", write_tiff, count) for count in (1, 3)),
        *(("a.ppm", write_ppm, count) for count in (1, 3)),
    ],
)
def test_unscaled_data_in_16_bit_samples_is_rejected(work_dir, name, write, channel_count):
    write(work_dir / name, make_samples(16, channel_count))
    np.testing.assert_array_equal(read_gray(name), GRAY)
    for bit_depth in (8, 10, 12, 14):
        write(work_dir / name, make_samples(bit_depth, channel_count))
        with pytest.raises(NbuildError, match="10, 12 or 14-bit data"):
            read_gray(name)


@pytest.mark.parametrize("gray", [GRAY, GRAY // 10], ids=["bright", "dark"])
def test_declared_bit_depth_sets_the_range(work_dir, gray):
    write_tiff(work_dir / "a.tif", make_samples(12, 1, gray), bit_depth=12)
    write_ppm(work_dir / "a.pgm", make_samples(10, 1, gray), maximum=1023)
    write_ppm(work_dir / "a.ppm", make_samples(12, 3, gray), maximum=4095)
    write_png(work_dir / "a.png", np.dstack([gray.astype(int) * 257]))
    for name in ("a.tif", "a.pgm", "a.ppm", "a.png"):
        np.testing.assert_allclose(read_gray(name), gray, atol=1, err_msg=name)


@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_tiff_without_a_white_level_is_rejected(work_dir, dtype):
    Image.fromarray(GRAY.astype(dtype)).save("a.tif")
    with pytest.raises(NbuildError, match="no white level"):
        read_gray("a.tif")


def test_directory_may_mix_formats_and_contain_other_files(work_dir):
    (work_dir / "deep").mkdir()
    np.save("a.npy", np.full((3, 2, 4), 1))
    np.savez("b.npz", x=np.full((2, 3, 2, 4), 2))
    Image.new("L", (5, 5), 3).save("deep/c.bmp")
    for name in ("labels.txt", "._a.npy"):
        (work_dir / name).write_text("no sample")
    assert [
        entry["x"].max() for entry in read_samples(work_dir, InputSchema([SPEC]), IDENTITY)
    ] == [
        1,
        2,
        2,
        3,
    ]


@pytest.mark.parametrize("name", ["a.npy", "a.npz", "a.jpg", "a.csv"])
def test_invalid_file_is_named_in_error(work_dir, name):
    (work_dir / name).write_text("1,2,3")
    with pytest.raises(NbuildError, match=name):
        read_inputs([name], [SPEC], IDENTITY)


def test_pickles_are_not_loaded(work_dir):
    np.save("a.npy", np.array([{}]))
    with pytest.raises(NbuildError, match="is not a numeric"):
        read_inputs(["a.npy"], [SPEC], IDENTITY)


def test_npz_accepts_any_key(work_dir):
    tensors = dict.fromkeys(["file", "allow_pickle", "/a/b:0", "a.npy", "a"], np.float32(1))
    write_npz(work_dir / "a.npz", tensors)
    assert read_npz(work_dir / "a.npz") == tensors


@pytest.mark.parametrize(
    ("height", "width", "expected"),
    [
        ((2, 64), (2, 64), (10, 30)),
        (20, (2, 640), (20, 60)),
        (5, (2, 640), (5, 15)),
        (20, (2, 40), (20, 40)),
        ((2, 15), (2, 15), (5, 15)),
        ((20, 99), (20, 99), (20, 60)),
    ],
)
def test_image_keeps_size_or_aspect_ratio_within_bounds(work_dir, height, width, expected):
    Image.new("RGB", (30, 10), (1, 2, 3)).save("a.png")
    extents = [
        make_dim(k, *x) if isinstance(x, tuple) else x
        for k, x in zip("hw", (height, width), strict=True)
    ]
    spec = TensorSpec.from_extents("x", (make_dim("n", 1, 4), 3, *extents), SPEC.dtype)
    x = read_inputs(["a.png"], [spec], IDENTITY)["x"]
    assert (x.shape, x[0, :, -1, -1].tolist()) == ((1, 3, *expected), [1, 2, 3])


def test_image_is_stretched_if_height_and_width_are_one_axis(work_dir):
    Image.new("RGB", (30, 10)).save("a.png")
    side = make_dim("side", 2, 64)
    spec = TensorSpec.from_extents("x", (1, 3, side, side), SPEC.dtype)
    assert read_inputs(["a.png"], [spec], IDENTITY)["x"].shape == (1, 3, 30, 30)


def test_numbered_files_are_read_in_numeric_order(work_dir):
    for number in (10, 2, 1):
        np.save(f"frame{number}.npy", np.full(SPEC.shape, number))
    samples = read_samples(work_dir, InputSchema([SPEC]), IDENTITY)
    assert [sample["x"].max() for sample in samples] == [1, 2, 10]
