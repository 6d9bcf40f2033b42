from hypothesis import given, settings
from hypothesis import strategies as st
from nbuild.quantizer.search import find_minimal_subset


@settings(derandomize=True, max_examples=200)
@given(st.lists(st.integers(0, 50), max_size=20), st.integers(0, 200))
def test_additive_errors_give_the_smallest_subset(errors, budget):
    ranked = sorted(range(len(errors)), key=errors.__getitem__, reverse=True)
    chosen = find_minimal_subset(
        ranked, lambda subset: sum(errors) - sum(errors[i] for i in subset) <= budget
    )
    min_count = next(
        n for n in range(len(errors) + 1) if sum(errors[i] for i in ranked[n:]) <= budget
    )
    assert len(chosen) == min_count
    assert sum(error for i, error in enumerate(errors) if i not in chosen) <= budget


def test_unnecessary_members_are_removed():
    assert find_minimal_subset(range(30), lambda subset: {3, 17} <= subset) == {3, 17}
