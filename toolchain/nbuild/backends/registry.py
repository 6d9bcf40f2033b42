"""Discovers the backends: nbuild's subpackages, and then the entry points of plug-ins."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from importlib.metadata import EntryPoint, entry_points
from operator import attrgetter
from pkgutil import iter_modules
from traceback import walk_tb

import nbuild.backends
from nbuild.backends.base import Backend
from nbuild.errors import NbuildError

ENTRY_POINT_GROUP = "nbuild.backends"
DEFAULT_ID = "ref"


class BackendRegistry:
    def __init__(self, backends: Iterable[Backend]) -> None:
        self._by_id: dict[str, Backend] = {}
        for backend in backends:
            if existing := self._by_id.get(backend.id):
                raise NbuildError(
                    f"two backends have the id {backend.id!r}: {type(existing).__module__} and "
                    f"{type(backend).__module__}. Uninstall one, or change its id."
                )
            self._by_id[backend.id] = backend

    def get(self, backend_id: str) -> Backend:
        if backend_id not in self._by_id:
            known_ids = ", ".join(self._by_id)
            raise NbuildError(f"there is no backend {backend_id!r}. Choose from: {known_ids}.")
        return self._by_id[backend_id]

    def get_default(self) -> Backend:
        return self.get(DEFAULT_ID)

    def list_backends(self) -> list[Backend]:
        return list(self._by_id.values())


@cache
def get_registry() -> BackendRegistry:
    packages = (module for module in iter_modules(nbuild.backends.__path__) if module.ispkg)
    built_in = [import_module(f"nbuild.backends.{package.name}").BACKEND for package in packages]
    plugins = sorted(entry_points(group=ENTRY_POINT_GROUP), key=attrgetter("name"))
    return BackendRegistry([*built_in, *map(_load_plugin, plugins)])


def _load_plugin(entry_point: EntryPoint) -> Backend:
    try:
        backend = entry_point.load()
        if not isinstance(backend, Backend):
            raise TypeError("it is not an instance of nbuild.backends.base.Backend")
        if not (backend.id.isascii() and backend.id.isidentifier()) or backend.id == "bundle":
            raise ValueError(f"its id {backend.id!r} is not a C identifier, or is reserved")
        if not backend.handlers:
            raise ValueError("it has no handlers")
        for path in (backend.runtime / "kernels.h", backend.templates):
            if not (path.is_file() or path.is_dir()):
                raise ValueError(f"{path} is missing")
    except Exception as error:
        raise _make_plugin_error(entry_point, error) from error
    return backend


@contextmanager
def attribute_errors_to_plugins() -> Iterator[None]:
    """Report an exception whose traceback includes a plug-in's module as that plug-in's error."""
    try:
        yield
    except NbuildError:
        raise
    except Exception as error:
        modules = (frame.f_globals.get("__name__", "") for frame, _ in walk_tb(error.__traceback__))
        packages = {module.partition(".")[0] for module in modules}
        for entry_point in entry_points(group=ENTRY_POINT_GROUP):
            if entry_point.module.partition(".")[0] in packages:
                raise _make_plugin_error(entry_point, error) from error
        raise


def _make_plugin_error(entry_point: EntryPoint, error: Exception) -> NbuildError:
    return NbuildError(
        f"the backend plug-in {entry_point.name!r} ({entry_point.value}) is broken: "
        f"{type(error).__name__}: {error}. Fix or uninstall its package."
    )
