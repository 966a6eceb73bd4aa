"""The `jaxq` command."""

from jaxq._cli.commands import app as app
