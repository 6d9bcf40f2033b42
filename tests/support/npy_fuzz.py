"""Fuzzes the C reader of .npy files under sanitizers, with NumPy as the reference."""

import argparse
import io
import random
import struct
import subprocess
import tempfile
import warnings
from collections import Counter
from itertools import product
from pathlib import Path

import numpy as np

from support.c_tools import RUNTIME_DIRECTORY, SANITIZER_FLAGS, WARNING_FLAGS, capture_output

# Indexed by nb_type. NumPy has no bfloat16.
TYPES = dict(
    enumerate(["?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "V2", "f4", "f8"])
)
SHAPES = [(), (1,), (5,), (0,), (2, 3), (3, 0, 2), (2, 3, 4), (1,) * 30 + (2, 3)]
TOKENS = [
    *b"{ } ( ) , : ' \" L - 0 00 True False 'descr' 'shape' '<f4' '|O' \\ \0 \xff".split(),
    *(b" ", b"\n", b"9" * 30, b"1," * 70, b"'fortran_order': True, ", b" " * 11000),
]


def compile_reader(directory):
    sources = [Path(__file__).parents[1] / "runtime_c/npy_reader.c"]
    sources += [RUNTIME_DIRECTORY / "program/linux/npy.c", RUNTIME_DIRECTORY / "core/model.c"]
    includes = [f"-I{RUNTIME_DIRECTORY}/{name}" for name in ("include", "program", "program/linux")]
    capture_output(
        "gcc",
        "-O1",
        "-g",
        *WARNING_FLAGS,
        *SANITIZER_FLAGS,
        *includes,
        *sources,
        "-o",
        directory / "reader",
    )
    return directory / "reader"


def generate_valid_files():
    """Yield (type_id, array, file) for each type, shape, byte order, memory order and version."""
    for type_id, code in TYPES.items():
        for shape in SHAPES:
            values = np.arange(np.prod(shape, dtype=int)).reshape(shape)
            array = values.astype("u2").view(code) if code == "V2" else values.astype(code)
            for order, layout, version in product("<>", "CF", (1, 2, 3)):
                stored = array.astype(array.dtype.newbyteorder(order), order=layout)
                file = io.BytesIO()
                np.lib.format.write_array(file, stored, (version, 0))
                yield type_id, array, file.getvalue()


def mutate_file(content, rng):
    """Most mutations keep the header length valid, so that they reach the parser."""
    width = 2 if content[6] == 1 else 4
    end = 8 + width + int.from_bytes(content[8 : 8 + width], "little")
    parts = [bytearray(part) for part in (content[:8], content[8 + width : end], content[end:])]
    for _ in range(rng.randint(1, 3)):
        part = rng.choices(parts, (1, 12, 1))[0]
        offset = rng.randint(0, len(part.rstrip()))
        part[offset : offset + rng.choice((0, 0, 1, 1, 4))] = rng.choice(
            (b"", rng.choice(TOKENS), rng.randbytes(1))
        )
    length = len(parts[1]) if rng.random() < 0.9 else rng.getrandbits(rng.choice((7, 8 * width)))
    mutated = parts[0] + length.to_bytes(width, "little") + parts[1] + parts[2]
    return bytes(mutated if rng.random() < 0.9 else mutated[: rng.randint(1, len(mutated))])


def read_all(reader, cases):
    """Return the reader's bytes for each (type_id, array, file), or None on an error."""
    records = (
        struct.pack(f"{array.ndim + 3}Q", type_id, array.ndim, *array.shape, len(content)) + content
        for type_id, array, content in cases
    )
    result = subprocess.run([reader], input=b"".join(records), capture_output=True)
    assert result.returncode == 0, result.stderr.decode(errors="replace")
    replies = io.BytesIO(result.stdout)
    return [replies.read(x.nbytes) if replies.read(1)[0] else None for _, x, _ in cases]


def fuzz_reader(reader, count, seed=0):
    """Assert that the reader and NumPy agree on every mutated file that both accept."""
    rng, valid_files, outcome_counts = random.Random(seed), list(generate_valid_files()), Counter()
    cases = [
        (n, x, mutate_file(content, rng)) for n, x, content in rng.choices(valid_files, k=count)
    ]
    for (_, array, content), actual in zip(cases, read_all(reader, cases), strict=True):
        if actual is None:
            outcome_counts["refused"] += 1
            continue
        try:
            with warnings.catch_warnings(action="ignore"):
                expected = np.load(io.BytesIO(content))
        except Exception:  # such as for white space or zeros that Python's grammar forbids
            outcome_counts["read, though NumPy does not"] += 1
            continue
        assert (expected.shape, expected.dtype.str[1:]) == (array.shape, array.dtype.str[1:]), (
            content
        )
        expected = (
            expected.view("u1") != 0 if expected.dtype == bool else expected.astype(array.dtype)
        )
        assert actual == expected.tobytes(), content
        outcome_counts["read as NumPy does"] += 1
    return outcome_counts


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=1_000_000)
    total, batch = parser.parse_args().count, 50_000
    with tempfile.TemporaryDirectory() as directory:
        program = compile_reader(Path(directory))
        starts = range(0, total, batch)
        print(
            dict(
                sum(
                    (fuzz_reader(program, min(batch, total - offset), offset) for offset in starts),
                    Counter(),
                )
            )
        )
