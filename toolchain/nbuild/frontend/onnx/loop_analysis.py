"""Finds the invariants, the counters and the iteration count of a Loop, from its body's nodes."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property, reduce
from typing import NamedTuple, TypeGuard

import onnx

from nbuild.frontend.common.loops import TRUE
from nbuild.frontend.onnx import structure
from nbuild.frontend.onnx.node import NotConstantError, read_scalar
from nbuild.frontend.onnx.scope import GraphScope, UnrollLimitError
from nbuild.frontend.onnx.values import OnnxValue, TensorSequence, describe_value
from nbuild.ir.builder import Builder
from nbuild.ir.dims import Dim, Extent, collect_symbols, get_bounds, maximum, minimum
from nbuild.ir.dtypes import BOOL, I32, I64
from nbuild.ir.tensor import View, constant

# The operators that keep the value of a one-element tensor.
_SCALAR_COPIES = ("Identity", "Reshape", "Squeeze", "Unsqueeze")
_INTEGER_TYPES = (onnx.TensorProto.INT32, onnx.TensorProto.INT64)
# The index of the smaller operand, and its least distance from the larger one.
_COMPARISONS = {
    "Less": (0, 1),
    "LessOrEqual": (0, 0),
    "Greater": (1, 1),
    "GreaterOrEqual": (1, 0),
}


class InductionVariable(NamedTuple):
    """A value that is `start + step * iteration`."""

    start: Extent
    step: int


class IterationCount(NamedTuple):
    limit: Extent
    is_exact: bool  # else the loop may stop earlier


class LoopAnalysis:
    """It evaluates values in a scope of its own, and so adds no operations to the model."""

    def __init__(
        self,
        scope: GraphScope,
        body: onnx.GraphProto,
        limit: View,
        condition: View,
        initial: Sequence[OnnxValue],
    ) -> None:
        self._scope, self._body = scope.create_nested().for_unrolling(), body
        self._limit, self._condition = limit, condition
        self._iteration_name, self._condition_name, *names = (x.name for x in body.input)
        self._initial = dict(zip(names, initial, strict=True))
        self._next_names = dict(zip(names, (x.name for x in body.output[1:]), strict=False))
        self._producers = {name: node for node in body.node for name in node.output}

    @cached_property
    def varying_names(self) -> list[str]:
        """Exporters pass weights and sizes as unchanged loop-carried values. Those are omitted."""
        pairs = self._next_names.items()
        return [name for name, output in pairs if self._skip_copies(output, ["Identity"]) != name]

    @cached_property
    def appended_items(self) -> dict[str, str]:
        """For each sequence that the body only appends to, the name of the appended tensor."""
        uses = [name for node in self._body.node for name in structure.list_operand_names(node)]
        uses += (value.name for value in self._body.output)
        items = {}
        for name in self.varying_names:
            match self._get_operation(self._skip_copies(self._next_names[name], ["Identity"])):
                case "SequenceInsert", [sequence, item] if sequence == name:
                    if uses.count(name) == 1 and isinstance(self._initial[name], TensorSequence):
                        items[name] = item
        return items

    @cached_property
    def counters(self) -> dict[str, InductionVariable]:
        """The body's inputs that are induction variables, and whose start has no new symbols."""
        variables = self._induction_variables.items()
        return {name: each for name, each in variables if self._is_known_outside(each.start)}

    @cached_property
    def iteration_count(self) -> IterationCount:
        limits = [self._read_extent(self._limit)]
        conjuncts = list(self._list_conjuncts(self._body.output[0].name))
        limits += (x for x in map(self._solve_conjunct, conjuncts) if x is not None)
        count = maximum(reduce(minimum, limits), 0)
        # The first condition typically fails just where a limit is not positive.
        is_entered = self._read_extent(self._condition)
        is_exact = len(limits) == 1 + len(conjuncts) and self._is_known_outside(is_entered * count)
        if is_exact or is_entered == 0:
            is_implied = get_bounds(count - is_entered * count) == (0, 0)
            return IterationCount(count if is_implied else is_entered * count, True)
        if not isinstance(count, Dim) and is_entered == 1:
            with self._suppress_unknown_values():
                return IterationCount(self._count_by_evaluation(count), True)
        return IterationCount(get_bounds(count)[1], False)

    @cached_property
    def _induction_variables(self) -> dict[str, InductionVariable]:
        variables = {self._iteration_name: InductionVariable(0, 1)}
        for name in self.varying_names:
            source, step = self._split_increment(self._next_names[name])
            if source == name and _is_integer_scalar(start := self._initial[name]):
                variables[name] = InductionVariable(self._read_extent(start), step)
        return variables

    def _list_conjuncts(self, name: str) -> Iterator[str]:
        """The terms of a condition, without those that are always true."""
        pending, visited = [name], {self._condition_name}
        while pending:
            name = self._skip_copies(pending.pop(), _SCALAR_COPIES, [onnx.TensorProto.BOOL])
            operator, operands = self._get_operation(name)
            if name not in visited and operator == "And":
                pending += operands
            elif name not in visited and not _is_constant_true(self._evaluate_invariant(name)):
                yield name
            visited.add(name)

    def _solve_conjunct(self, name: str) -> Extent | None:
        """The iteration count, if the term compares an induction variable with an invariant."""
        operator, operands = self._get_operation(name)
        if operator not in _COMPARISONS or len(operands) != 2:
            return None
        smaller_index, distance = _COMPARISONS[operator]
        for index, operand in enumerate(operands):
            source, offset = self._split_increment(operand)
            variable, sign = self._induction_variables.get(source), 1 - 2 * (index != smaller_index)
            bound = self._evaluate_invariant(operands[1 - index]) if variable else None
            if variable and variable.step * sign > 0 and _is_integer_scalar(bound):
                margin = (self._read_extent(bound) - variable.start - offset) * sign - distance
                return maximum(margin // (variable.step * sign) + 2, 1)
        return None

    def _split_increment(self, name: str) -> tuple[str, int]:
        """Express a value as another one plus a constant."""
        name = self._skip_copies(name, _SCALAR_COPIES, _INTEGER_TYPES)
        operator, operands = self._get_operation(name)
        for index in {"Add": (1, 0), "Sub": (1,)}.get(operator, ()) if len(operands) == 2 else ():
            if _is_integer_scalar(x := self._evaluate_invariant(operands[index])) and x.is_constant:
                source = self._skip_copies(operands[1 - index], _SCALAR_COPIES, _INTEGER_TYPES)
                return source, x.array.item() * (1 if operator == "Add" else -1)
        return name, 0

    def _get_operation(self, name: str) -> tuple[str, list[str]]:
        """The operator and the inputs of the body's node that defines `name`, if there is one."""
        node = self._producers.get(name)
        if node is None or structure.get_function_key(node) in self._scope.translation.functions:
            return "", []
        return structure.get_operator_name(node), [each for each in node.input if each]

    def _skip_copies(
        self, name: str, operators: Sequence[str], cast_types: Sequence[int] = ()
    ) -> str:
        for _ in self._body.node:  # a bound, since the body may have a cycle
            operator, operands = self._get_operation(name)
            attributes = self._producers[name].attribute if operator == "Cast" else ()
            is_cast = any(each.name == "to" and each.i in cast_types for each in attributes)
            if not operands or not (operator in operators or is_cast):
                break
            name = operands[0]
        return name

    def _evaluate_invariant(self, name: str) -> OnnxValue:
        """Return None if the value may differ between iterations."""
        varying = [self._iteration_name, *self.varying_names]
        if structure.find_ancestors(self._body, [name]).isdisjoint(varying):
            inputs = {**self._initial, self._condition_name: TRUE}
            with self._suppress_unknown_values():
                return self._scope.translate_graph(self._body, inputs, [name])[0]
        return None

    @contextmanager
    def _suppress_unknown_values(self) -> Iterator[None]:
        with (
            suppress(NotConstantError, UnrollLimitError),
            self._scope.translation.unwind_on_error(),
        ):
            yield

    def _read_extent(self, value: View) -> Extent:
        return self._scope.shape_values.read_extents(value, saturates=True)[0]

    def _is_known_outside(self, extent: Extent) -> bool:
        defined = self._scope.builder.build_graph((), ()).find_defined_symbols()
        is_local = not collect_symbols([extent]).isdisjoint(defined)
        return not (is_local or self._scope.shape_values.is_data_dependent(extent))

    def _count_by_evaluation(self, limit: int) -> int:
        """Evaluate only the part of the body that the condition depends on, until it is false."""
        scope, state = self._scope, dict(self._initial)
        condition_output = self._body.output[0].name
        outputs, ancestors = [condition_output], set[str]()
        while added := structure.find_ancestors(self._body, outputs) - ancestors:
            ancestors |= added
            required = [name for name in state if name in ancestors]
            outputs = [condition_output, *(self._next_names[name] for name in required)]
        for iteration in range(limit):
            controls = {self._iteration_name: constant(iteration, I64), self._condition_name: TRUE}
            condition, *updated = scope.translate_graph(self._body, state | controls, outputs)
            state.update(zip(required, updated, strict=True))
            if not read_scalar("cond", require_condition(scope.builder, condition)):
                return iteration + 1
        return limit


def require_condition(builder: Builder, value: OnnxValue) -> View:
    if not isinstance(value, View) or value.dtype != BOOL:
        raise TypeError(f"the first output of body must be a bool; got {describe_value(value)}")
    return builder.reshape(value, ())


def _is_integer_scalar(value: OnnxValue) -> TypeGuard[View]:
    return isinstance(value, View) and value.size == 1 and value.dtype in (I32, I64)


def _is_constant_true(value: OnnxValue) -> bool:
    return isinstance(value, View) and value.is_constant and bool(value.unbroadcast().array.all())
