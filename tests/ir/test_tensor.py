"""Views against NumPy's own strides."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from nbuild.errors import NbuildError
from nbuild.ir.dtypes import F32, I32
from nbuild.ir.tensor import Tensor, coalesce_axes, constant

seeded = settings(max_examples=200, derandomize=True, deadline=None, database=None)
shapes = st.lists(st.integers(1, 4), max_size=4).map(tuple)


def make_index_array(shape):
    return np.arange(math.prod(shape), dtype=I32).reshape(shape)


@st.composite
def draw_views(draw, shape=None):
    """A view of a constant whose elements are their own positions, and NumPy's like of it."""
    array = make_index_array(draw(shapes) if shape is None else shape)
    view = constant(array)
    for move in draw(st.lists(st.sampled_from("psifbm"), max_size=4)):
        axis = draw(st.integers(-view.rank, view.rank - 1)) if view.rank else 0
        if move == "b" or not view.rank:
            view, array = view.unsqueeze(axis), np.expand_dims(array, axis)
            wider = [2 if n == 1 else n for n in view.shape]
            view, array = view.broadcast(wider), np.broadcast_to(array, wider)
        elif move == "p":
            order = draw(st.permutations(range(view.rank)))
            view, array = view.permute(order), array.transpose(order)
        elif move == "m":
            view, array = view.move_axis(axis, -1), np.moveaxis(array, axis, -1)
        elif move == "f":
            view, array = view.flip(axis), np.flip(array, axis)
        else:
            start, step = (
                draw(st.integers(0, view.shape[axis] - 1)),
                draw(st.sampled_from([1, 2, -1])),
            )
            places = np.arange(view.shape[axis])[start::step]
            view = (
                view.index(axis, start)
                if move == "i"
                else view.slice(axis, start, len(places), step)
            )
            array = np.take(array, start if move == "i" else places, axis)
    return view, np.asarray(array)


def is_affine(positions):
    """Whether strides can express this sample."""
    steps = (np.diff(positions, axis=axis) for axis in range(positions.ndim))
    return all(len(np.unique(each)) <= 1 for each in steps)


@seeded
@given(draw_views())
def test_view_matches_numpy_indexing(sample):
    view, array = sample
    np.testing.assert_array_equal(view.array, array, strict=True)
    assert view.is_dense == bool(np.all(np.diff(array.ravel()) == 1))
    assert set(view.unbroadcast().array.flat) == set(array.flat)
    assert view.unbroadcast().size == len(set(array.flat))
    once = sorted(array.flat) == list(range(view.tensor.size))
    assert view.covers_tensor == (once and min(view.strides, default=0) >= 0)


@seeded
@given(draw_views(), st.data())
def test_reshape_is_a_view_whenever_strides_can_express_it(sample, data):
    view, array = sample
    shape, left = [], view.size
    for _ in range(data.draw(st.integers(0, 3))):
        shape.append(data.draw(st.sampled_from([n for n in range(1, left + 1) if left % n == 0])))
        left //= shape[-1]
    result, expected = view.try_reshape([*shape, left]), array.reshape(*shape, left)
    assert (result is not None) == is_affine(expected)
    assert result is None or np.array_equal(result.array, expected)


@seeded
@given(draw_views(), st.data())
def test_rebased_view_addresses_the_relocated_elements(sample, data):
    storage, stored = sample
    view, positions = data.draw(
        draw_views(data.draw(st.sampled_from([storage.shape, (storage.size,)])))
    )
    result = view.rebase(storage)
    assert result is None or np.array_equal(result.array, stored.ravel()[positions])
    assert result or not storage.is_dense


@seeded
@given(draw_views(), st.data())
def test_view_composed_with_itself_is_the_companion(sample, data):
    companion, array = sample
    order = data.draw(st.permutations(range(companion.rank)))
    cover = Tensor("cover", companion.shape, F32).view().permute(order)
    result = cover.compose_view(cover, companion.permute(order))
    np.testing.assert_array_equal(result.array, array.transpose(order))


@seeded
@given(draw_views())
def test_coalescing_preserves_element_order(sample):
    view, array = sample
    fresh = view.allocate_like(I32)
    assert fresh.covers_tensor and fresh.shape == view.shape
    fresh.tensor.data = make_index_array(fresh.tensor.shape)
    first, second = coalesce_axes([view, fresh])
    assert first.shape == second.shape and 1 not in first.shape
    np.testing.assert_array_equal(first.array.ravel(), array.ravel())
    np.testing.assert_array_equal(second.array.ravel(), fresh.array.ravel())


def test_invalid_view_operations_raise():
    view = constant(make_index_array((2, 3)))
    with pytest.raises(IndexError):
        view.slice(1, 1, 2, 2)
    with pytest.raises(ValueError, match="broadcast"):
        view.broadcast((3,))
    with pytest.raises(ValueError, match="reshaped"):
        view.try_reshape((5,))
    with pytest.raises(NbuildError, match="too large"):
        Tensor("huge", (0, 2**20, 2**20), F32)
