"""Expands the patterns of --state, and validates its pairs against a graph."""

from collections.abc import Collection, Mapping, Sequence

from nbuild.data.schema import TensorSpec
from nbuild.errors import NbuildError
from nbuild.globs import compile_glob
from nbuild.tables import format_suggestion


def resolve_state_pairs(
    patterns: Mapping[str, str],
    input_specs: Sequence[TensorSpec],
    output_specs: Sequence[TensorSpec],
) -> dict[str, str]:
    """Return the name of the input that each state output feeds."""
    inputs = {spec.name: spec for spec in input_specs}
    outputs = {spec.name: spec for spec in output_specs}
    state: dict[str, str] = {}
    for source, destination in patterns.items():
        if not (pairs := _expand_pattern(source, destination, outputs)):
            swapped = _expand_pattern(destination, source, outputs)
            if swapped and all(name in inputs for name in swapped.values()):
                raise NbuildError(
                    f"--state takes the output first: write --state {destination}={source}"
                )
            suggestion = format_suggestion(source, outputs)
            raise NbuildError(f"--state: the model has no output {source!r}. {suggestion}")
        for output_name, input_name in pairs.items():
            if input_name not in inputs:
                suggestion = format_suggestion(input_name, inputs)
                raise NbuildError(f"--state: the model has no input {input_name!r}. {suggestion}")
            if state.setdefault(output_name, input_name) != input_name:
                raise NbuildError(
                    f"--state feeds two inputs from the output {output_name!r}. Choose one."
                )
    for output_name, input_name in state.items():
        _check_can_feed(outputs[output_name], inputs[input_name])
        if list(state.values()).count(input_name) > 1:
            raise NbuildError(
                f"--state feeds the input {input_name!r} from two outputs. Choose one."
            )
    if state and outputs.keys() == state.keys():
        raise NbuildError("--state leaves the model with no output. Add one with --outputs.")
    return state


def _expand_pattern(source: str, destination: str, names: Collection[str]) -> dict[str, str]:
    """Each * of `source` matches any text, which replaces the same * of `destination`."""
    if source in names:
        return {source: destination}
    if source.count("*") != destination.count("*"):
        raise NbuildError(
            f"--state {source}={destination} needs the same number of * on both sides, "
            "as in 'present.*=past_key_values.*'."
        )
    pattern, destination_parts = compile_glob(source), destination.split("*")
    return {
        match[0]: "".join(map(str.__add__, destination_parts, (*match.groups(), "")))
        for match in filter(None, map(pattern.fullmatch, names))
    }


def _check_can_feed(source: TensorSpec, destination: TensorSpec) -> None:
    """Ranges need only overlap: each run checks the output's shape against the input's bounds."""
    if (source.dtype, len(source.shape)) != (destination.dtype, len(destination.shape)) or any(
        max(a[0], b[0]) > min(a[1], b[1])
        for a, b in zip(source.bounds, destination.bounds, strict=True)
    ):
        raise NbuildError(
            f"--state: the output {source} cannot feed the input {destination}. "
            "They need the same type and shape. If the state grows, give its axis a range from 0 "
            "with --dim or --shape."
        )
