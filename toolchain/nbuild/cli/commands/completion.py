"""nbuild completion"""

import click

_EXAMPLES = """\b
Examples:
  eval "$(nbuild completion bash)"
  nbuild completion fish > ~/.config/fish/completions/nbuild.fish
"""


@click.command("completion", epilog=_EXAMPLES)
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_context
def command(ctx: click.Context, shell: str) -> None:
    """Print the completion script for a shell."""
    from click.shell_completion import shell_complete

    shell_complete(ctx.find_root().command, {}, "nbuild", "_NBUILD_COMPLETE", f"{shell}_source")
