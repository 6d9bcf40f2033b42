"""Validates a bundle's name, which becomes C symbols, a header and CMake targets."""

import re

from nbuild.errors import NbuildError

# With the bundle's include/ on the search path, these would shadow a system header.
_SYSTEM_HEADERS = """
    aio alloca arm_acle arm_bf16 arm_fp16 arm_neon assert byteswap complex ctype dirent dlfcn elf
    endian err errno error fcntl features fenv float getopt glob iconv inttypes iso646 libintl
    limits link locale malloc math memory netdb poll pthread regex sched search semaphore setjmp
    signal spawn stdalign stdarg stdatomic stdbool stddef stdint stdio stdlib stdnoreturn string
    strings syscall syslog termios tgmath threads time uchar ucontext unistd wait wchar wctype
"""
# Likewise for lib/ and the system's libraries, and for CMake's built-in targets.
_SYSTEM_LIBRARIES = "c dl gcc m rt"
_CMAKE_TARGETS = "all clean edit_cache help install package preinstall rebuild_cache test"
# CMake has no way to quote these where it expects a target.
_CMAKE_KEYWORDS = """
    ALIAS ARCHIVE BUNDLE COMPONENT DESCRIPTION DESTINATION EXPORT FRAMEWORK IMPORTED INCLUDES
    INTERFACE LIBRARY MODULE OBJECT OBJECTS OPTIONAL PRIVATE PROPERTIES PUBLIC RESOURCE RUNTIME
    SHARED STATIC TARGETS UNKNOWN
"""
_RESERVED_NAMES = frozenset(
    f"{_SYSTEM_HEADERS} {_SYSTEM_LIBRARIES} {_CMAKE_TARGETS} {_CMAKE_KEYWORDS}".split()
)


def check_bundle_name(name: str) -> None:
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,63}", name):
        problem = "is not a C identifier of up to 64 characters that starts with a letter"
    elif re.match(r"(nb|nbuild)(_|$)", name, re.IGNORECASE):
        problem = "would collide with the symbols of nbuild's runtime"
    elif name in _RESERVED_NAMES:
        problem = "is reserved by a system header, a system library or CMake"
    else:
        return
    raise NbuildError(f"the name {name[:80]!r} {problem}. Choose another with --name.")
