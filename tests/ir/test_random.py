"""The generators, against their published known-answer vectors."""

import pytest
from nbuild.ir.random import compute_philox, derive_key, generate_uniform


# From the file kat_vectors of Random123.
@pytest.mark.parametrize(
    ("counter", "key", "expected"),
    [
        ([0] * 4, 0, [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]),
        ([2**32 - 1] * 4, 2**64 - 1, [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]),
        (
            [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344],
            0x299F31D0_A4093822,
            [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1],
        ),
    ],
)
def test_philox_matches_known_answers(counter, key, expected):
    assert compute_philox(counter, key).tolist() == expected


def test_uniform_numbers_are_the_high_bits_of_philox():
    assert (generate_uniform(0, 0, 3) * 2**24).tolist() == [0x6627E8, 0xE169C5, 0xBC57AC]


def test_keys_match_known_answers_of_splitmix64():
    expected = [6457827717110365317, 3203168211198807973, 9817491932198370423]
    assert [derive_key(1234567, index) for index in range(3)] == expected
