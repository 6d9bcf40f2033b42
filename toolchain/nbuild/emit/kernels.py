"""Renders the code of each stage, deduplicates it, and groups the definitions into files.

A CPU stage defines an `nb_kernel`, which model.c can declare. A device stage defines a constant
whose type only its backend knows, so model.c includes those definitions instead.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from jinja2 import TemplateError

from nbuild.backends.base import HOST
from nbuild.backends.stage import Code, Stage
from nbuild.emit.templating import get_environment
from nbuild.errors import NbuildError
from nbuild.lowering.program import RunStep

# Files compile in parallel, but each has to parse the headers.
_CHARACTERS_PER_FILE, _MAX_FILES_PER_BACKEND = 24_000, 32

_SYMBOL_PLACEHOLDER = "NB_OWN_SYMBOL"  # so that duplicate definitions have equal text


@dataclass(eq=False)
class KernelDefinition:
    symbol: str
    backend_id: str  # of its template
    runs_on_cpu: bool
    text: str
    stages: list[Stage] = field(default_factory=list)


@dataclass(frozen=True)
class KernelFile:
    stem: str
    backend_id: str
    runs_on_cpu: bool
    definitions: list[KernelDefinition]

    @property
    def name(self) -> str:
        return self.stem + (".c" if self.runs_on_cpu else ".h")


class KernelTable:
    def __init__(self, symbol_prefix: str) -> None:
        self._symbol_prefix = symbol_prefix
        self._by_text: dict[str, KernelDefinition] = {}
        self._collision_counts: Counter[str] = Counter()
        self._used_symbols: set[str] = set()
        self.symbols: dict[Stage, str] = {}

    def add_step(self, step: RunStep) -> str:
        """Define the code of `step` unless an equal definition exists. Return its symbol."""
        stage, code = step.stage, step.stage.code
        if stage not in self.symbols:
            text = _render_code(stage)
            if text not in self._by_text:
                symbol = self._make_unique_symbol(code.name)
                self._by_text[text] = KernelDefinition(
                    symbol=symbol,
                    backend_id=_get_backend_id(code),
                    runs_on_cpu=step.backend.memory == HOST,
                    text=text.replace(_SYMBOL_PLACEHOLDER, symbol).strip(),
                )
            self._by_text[text].stages.append(stage)
            self.symbols[stage] = self._by_text[text].symbol
        return self.symbols[stage]

    def split_into_files(self) -> Iterator[KernelFile]:
        groups = defaultdict(list)
        for definition in self._by_text.values():
            groups[definition.backend_id, definition.runs_on_cpu].append(definition)
        for (backend_id, runs_on_cpu), definitions in groups.items():
            parts = _split_evenly(definitions) if runs_on_cpu else [definitions]
            for number, part in enumerate(parts, 1):
                yield KernelFile(f"kernels_{backend_id}_{number}", backend_id, runs_on_cpu, part)

    def _make_unique_symbol(self, name: str) -> str:
        stem = symbol = re.sub(r"\W", "_", f"{self._symbol_prefix}_{name}", flags=re.ASCII)
        while symbol in self._used_symbols:
            self._collision_counts[stem] += 1
            symbol = f"{stem}_{self._collision_counts[stem] + 1}"
        self._used_symbols.add(symbol)
        return symbol


def _split_evenly(definitions: list[KernelDefinition]) -> list[list[KernelDefinition]]:
    total_length = sum(len(definition.text) for definition in definitions)
    file_count = min(total_length // _CHARACTERS_PER_FILE + 1, _MAX_FILES_PER_BACKEND)
    parts, offset = defaultdict(list), 0
    for definition in definitions:
        parts[offset * file_count // total_length].append(definition)
        offset += len(definition.text)
    return list(parts.values())


def _render_code(stage: Stage) -> str:
    code = stage.code
    dims_operand = f"operands[{len(stage.inputs + stage.outputs)}]" if stage.is_dynamic else None
    try:
        template = get_environment().get_template(code.template)
        text = template.render(code.params, symbol=_SYMBOL_PLACEHOLDER, dims_operand=dims_operand)
    except TemplateError as error:
        raise _make_template_error(code, f"{type(error).__name__}: {error}") from error
    if _SYMBOL_PLACEHOLDER not in text:
        raise _make_template_error(code, "it does not define {{ symbol }}")
    return text


def _get_backend_id(code: Code) -> str:
    return code.template.partition("/")[0]


def _make_template_error(code: Code, cause: str) -> NbuildError:
    backend_id = _get_backend_id(code)
    return NbuildError(
        f"the template {code.template} of backend {backend_id!r} is broken: {cause}."
    )
