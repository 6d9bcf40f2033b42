"""Links objects into a Linux program or a bare-metal image."""

import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from zipfile import ZipFile, ZipInfo

from nbuild.compile import cache, zig
from nbuild.target import Target

Linker = Callable[[Sequence[Path], Path], None]

# Without it a Cortex-A53, as in the Raspberry Pi 3, may load from a wrong address.
_A53_ERRATUM_FLAG = "--fix-cortex-a53-843419"
_COMMAND_MEMBER = "link-command"
_ZIG_CACHE = "zig-cache"


def make_linux_linker(
    target: Target,
    libraries: Sequence[str],
    work_directory: Path,
    on_libc_build: Callable[[], None],
) -> Linker:
    """Return a linker that runs LLD on the command that `zig cc` would use.

    `zig cc` neither passes on the erratum flag, nor builds its C library as a separate product. Its
    verbose link command is its only list of the startup files and libraries, in their order.
    """
    triple = zig.get_triple(target, is_dynamic=bool(libraries))
    archive_path = work_directory / "libc.zip"

    def build_archive() -> None:
        on_libc_build()
        _build_libc_archive(triple, libraries, archive_path)

    cache.fetch_or_build(
        [argument.encode() for argument in ("libc", triple, *libraries)],
        archive_path,
        build_archive,
    )
    with ZipFile(archive_path) as archive:
        archive.extractall(work_directory)
    command = (work_directory / _COMMAND_MEMBER).read_text().split()
    command += [_A53_ERRATUM_FLAG] if target.arch == "aarch64" else []

    def link(inputs: Sequence[Path], program: Path) -> None:
        substitutions = {"empty.o": inputs, "empty": [program]}
        zig.run_zig(
            [
                expanded
                for argument in command
                for expanded in substitutions.get(argument, [argument])
            ],
            work_directory,
        )

    return link


def _build_libc_archive(triple: str, libraries: Sequence[str], archive_path: Path) -> None:
    """Link an empty program, and archive the link command with the libraries that zig built."""
    with tempfile.TemporaryDirectory(dir=archive_path.parent) as name:
        directory = Path(name)
        (directory / "empty.c").write_text("int main(void) { return 0; }\n")
        zig.run_zig(["cc", "-target", triple, "-O2", "-c", "empty.c", "-o", "empty.o"], directory)
        command = ["cc", "-target", triple, "-O2", "-s", "-Wl,--gc-sections", "-o", "empty"]
        command += ["empty.o", *(f"-l{library}" for library in libraries)]
        # The printed command is not quoted. A relative cache path keeps spaces out of it.
        variables = dict.fromkeys(zig.CACHE_VARIABLES, _ZIG_CACHE) | {"ZIG_VERBOSE_LINK": "1"}
        stderr = zig.run_zig(command, directory, **variables)
        (link_command,) = (line for line in stderr.splitlines() if " empty.o" in line)
        with ZipFile(archive_path, "w") as archive:
            archive.writestr(_COMMAND_MEMBER, link_command)
            for argument in {
                argument for argument in link_command.split() if _ZIG_CACHE in argument
            }:
                archive.writestr(ZipInfo(argument), (directory / argument).read_bytes())


def make_image_linker(source_directory: Path, extra_flags: Sequence[str] = ()) -> Linker:
    """Return a linker that writes an ELF file, for debuggers, and the bootable .img beside it."""
    script = source_directory / "runtime/program/baremetal/image.ld"
    command = ["ld.lld", "--gc-sections", _A53_ERRATUM_FLAG, *extra_flags, "-T", str(script)]

    def link(inputs: Sequence[Path], program: Path) -> None:
        zig.run_zig([*command, *inputs, "-o", program])
        zig.run_zig([*command, *inputs, "--oformat=binary", "-o", program.with_suffix(".img")])

    return link
