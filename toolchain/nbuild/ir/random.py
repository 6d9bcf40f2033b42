"""The random number generators of the runtime, in NumPy."""

import hashlib
from collections.abc import Sequence

import numpy as np

from nbuild.ir.dtypes import U64
from nbuild.ir.evaluate import evaluate
from nbuild.ir.expr import Expr, call, const

_MASK32 = 2**32 - 1


def derive_key(seed: int, draw_index: int) -> int:
    """The result of execution `draw_index` of `DrawRandomKey` in a session.

    With a key as `seed`, it gives the key of iteration `draw_index` of a loop.
    """
    return int(evaluate(make_derived_key(const(seed, U64), const(draw_index, U64)), ()))


def make_derived_key(seed: Expr, index: Expr) -> Expr:
    """Output `index` of SplitMix64."""
    state = seed + (index + 1) * 0x9E3779B97F4A7C15
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        state = call("xor", state, call("shr", state, shift)) * factor
    return state


def derive_stream(names: Sequence[str], seed: float) -> int:
    """The stream of a model's node, from its path of `names` and its own `seed`."""
    digest = hashlib.blake2b(ascii([*names, float(seed)]).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little")


def generate_normal(key: int, stream: int, count: int) -> np.ndarray:
    """Standard normal float32 numbers: the Box-Muller transform of two adjacent streams."""
    u, v = (generate_uniform(key, stream ^ index, count).astype(float) for index in range(2))
    return (np.sqrt(-2 * np.log(1 - u)) * np.sin(np.pi * (v - 0.5))).astype(np.float32)


def generate_uniform(key: int, stream: int, count: int) -> np.ndarray:
    """The first `count` elements of `ops.Random`. They do not depend on `count`."""
    block_indices = np.arange(-(-count // 4))
    words = compute_philox([block_indices, 0, stream & _MASK32, stream >> 32], key)
    return (words.ravel()[:count] >> 8).astype(np.float32) * np.float32(2**-24)


def compute_philox(counter: Sequence[np.typing.ArrayLike], key: int) -> np.ndarray:
    """Philox4x32-10 (Salmon et al., SC 2011) of the 4 words of `counter`, along a new last axis."""
    a, b, c, d = np.broadcast_arrays(*(np.asarray(word, np.uint64) for word in counter))
    for round_index in range(10):
        low_key = (key + round_index * 0x9E3779B9) & _MASK32
        high_key = ((key >> 32) + round_index * 0xBB67AE85) & _MASK32
        p, q = a * 0xD2511F53, c * 0xCD9E8D57
        a, b, c, d = q >> 32 ^ b ^ low_key, q & _MASK32, p >> 32 ^ d ^ high_key, p & _MASK32
    return np.stack([a, b, c, d], axis=-1)
