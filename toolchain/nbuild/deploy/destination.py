"""The interface that every kind of flash destination implements."""

from abc import ABC, abstractmethod
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol


class FlashProgressCallback(Protocol):
    def __call__(self, step: str, fraction: float | None = None) -> None: ...


@dataclass(frozen=True)
class FlashOptions:
    dry_run: bool = False
    firmware: Path | None = None
    no_selftest: bool = False  # accept a bundle without a self-test


class FlashDestination(ABC):
    def __init__(self, options: FlashOptions) -> None:
        self.options = options
        self.resources = ExitStack()

    def prepare(self) -> str | None:
        """Run the read-only steps that may need the terminal. Return any confirmation prompt."""
        return None

    @abstractmethod
    def write(self, report_progress: FlashProgressCallback) -> str:
        """Return a message that states what was done, or what a dry run would have done."""

    def abort_transfer(self) -> None:  # noqa: B027  (local destinations stop in `report_progress`)
        """Interrupt `write` from another thread."""
