"""The progress of concurrent jobs: bars on a terminal, and one line per step in a log."""

import threading

import click
from rich.progress import BarColumn, Progress, TaskID, TaskProgressColumn, TextColumn

from nbuild.cli.terminal import console, escape_text


class ProgressBars:
    def __init__(self, quiet: bool) -> None:
        self._quiet, self._lock = quiet, threading.Lock()
        self._tasks: dict[str, tuple[str, TaskID]] = {}  # each job's current step and its bar
        self._progress = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            TaskProgressColumn(),
            console=console,
            transient=True,
        )

    def update_job(self, job: str, step: str, fraction: float | None) -> None:
        if self._quiet:
            return
        description = escape_text(f"{job}: {step}")
        with self._lock:
            if job not in self._tasks or self._tasks[job][0] != step:
                self._remove_task(job)
                total = None if fraction is None else 1
                self._tasks[job] = step, self._progress.add_task(description, total=total)
                if console.is_terminal:
                    self._progress.start()  # not earlier, since it would overdraw prompts
                else:
                    click.echo(f"{description}...", err=True)
            self._progress.update(self._tasks[job][1], completed=fraction)

    def remove_job(self, job: str) -> None:
        with self._lock:
            self._remove_task(job)

    def close(self) -> None:
        if self._progress.live.is_started:
            self._progress.stop()

    def _remove_task(self, job: str) -> None:
        if job in self._tasks:
            self._progress.remove_task(self._tasks.pop(job)[1])
