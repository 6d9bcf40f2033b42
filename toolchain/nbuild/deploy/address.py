"""Parses URLs of the form ssh://user@host:port/path."""

import re
from dataclasses import dataclass
from typing import Self

from nbuild.errors import NbuildError

SSH_SCHEME = "ssh://"

# The user and the host cannot start with a dash, or contain shell metacharacters, which a
# ProxyCommand would interpret.
_AUTHORITY_PATTERN = re.compile(
    r"(?:(?P<user>\w[\w.@+-]*)@)?"
    r"(?:(?P<host>\w[\w.+-]*)|\[(?P<ipv6>[0-9a-fA-F:.]+(?:%[\w.-]+)?)\])"
    r"(?::(?P<port>[0-9]{0,5}))?"
)


@dataclass(frozen=True)
class SshAddress:
    host: str
    user: str | None = None
    port: int | None = None
    directory: str | None = None  # absolute, or starting with "." if relative to the home directory

    @classmethod
    def parse(cls, url: str) -> Self:
        """Parse `url`. Its path is literal: %, ? and # have no special meaning."""
        authority, _, path = url.removeprefix(SSH_SCHEME).partition("/")
        match = _AUTHORITY_PATTERN.fullmatch(authority)
        if not url.startswith(SSH_SCHEME) or not match or "\0" in path:
            raise NbuildError(
                f"invalid board address {redact_password(url)!r:.200}: expected "
                "ssh://[USER@]HOST[:PORT]/PATH, with no password. ssh prompts for one if needed."
            )
        port = int(match["port"]) if match["port"] else None
        if port is not None and not 0 < port < 65536:
            raise NbuildError(f"the SSH port must be from 1 to 65535; got {port}.")
        directory = f".{path[1:]}/" if path.partition("/")[0] == "~" else f"/{path}"
        host = match["host"] or match["ipv6"]
        return cls(host, match["user"], port, directory.rstrip("/") or None)

    @property
    def ssh_arguments(self) -> list[str]:
        """An omitted user or port is left to the ssh configuration."""
        user_option = ["-l", self.user] if self.user else []
        port_option = ["-p", str(self.port)] if self.port else []
        return [*user_option, *port_option, "--", self.host]


def redact_password(url: str) -> str:
    return re.sub(r"^((?:\w+://)?[^/:@]*):(?!//).*@", r"\1:...@", url)
