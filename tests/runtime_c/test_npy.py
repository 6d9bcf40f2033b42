import pytest
from support import npy_fuzz


@pytest.fixture(scope="module")
def reader(tmp_path_factory):
    return npy_fuzz.compile_reader(tmp_path_factory.mktemp("npy"))


def test_reads_every_format_that_numpy_saves(reader):
    cases = list(npy_fuzz.generate_valid_files())
    assert npy_fuzz.read_all(reader, cases) == [array.tobytes() for _, array, _ in cases]


def test_rejects_truncated_file_and_trailing_bytes(reader):
    type_id, array, content = next(
        case for case in npy_fuzz.generate_valid_files() if case[1].ndim == 2
    )
    files = [*(content[:end] for end in range(1, len(content))), content + b"\0"]
    assert set(npy_fuzz.read_all(reader, [(type_id, array, file) for file in files])) == {None}


def test_mutated_file_is_rejected_or_matches_numpy(reader):
    outcome_counts = npy_fuzz.fuzz_reader(reader, 20_000)
    assert outcome_counts["refused"] > 10_000
    assert outcome_counts["read as NumPy does"] > 500
