"""The subcommands that the host and the plugins add to `astrid`."""

from astrid import plugins


def plugin_subcommands() -> dict[str, str]:
    """Maps each name to "module:attribute" of a `typer.Typer`, which either has that name or holds a command of it."""
    added = {name: app for plugin in plugins.load() for name, app in plugin.subcommands.items()}
    added["sessions"] = f"{added.get('sessions', '')} astrid.host.transfer_commands:app"
    return added | {"serve": "astrid.host.serve.command:app", "worker": "astrid.host.worker.command:app"}


def subcommand_context() -> object:
    """What a subcommand finds in its context's `obj`."""
    from astrid.host.cluster_upkeep import Upkeep

    return Upkeep()
