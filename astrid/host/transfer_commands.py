"""`astrid sessions push` and `pull`. The cluster's modules are imported only when one of them runs."""

import os
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from astrid.protocol.errors import SessionBusyError, UsageError
from astrid.protocol.requests import SessionOptions
from astrid.util.console import complain, confirm, say, show_upload, synchronous, workspace

if TYPE_CHECKING:
    from astrid.config.settings import Settings

app = typer.Typer(name="sessions")
SessionId = Annotated[str, typer.Argument(metavar="ID", help="A session's id, or the start of it.")]


@app.command()
@synchronous
async def push(session: SessionId) -> None:
    """Copy a closed session and its workspace to the cluster's storage, for another machine to pull."""
    settings = await _settings()
    from astrid.host.cluster.connection import open_cluster
    from astrid.host.cluster.sending import inspect
    from astrid.host.cluster.transfer import push_session
    from astrid.host.sessions import detached_flags, find
    from astrid.storage.sessions import is_open

    info = await find(session)
    if not os.path.isdir(info.workspace):
        raise UsageError(f"Session {info.id} belongs to {info.workspace}, which is gone.")
    async with open_cluster(settings.cluster) as cluster:
        if is_open(cluster.home, info.id):
            raise SessionBusyError(f"Session {info.id} is open. Close it first, or use /detach.")
        local = await inspect(SessionOptions(folder := Path(info.workspace), detached_flags(info.id)))
        step = await push_session(cluster, info.id, folder, show_upload, local)
    for note in step.files.notes if step.files else ():
        complain(note)
    say(f"Pushed session {info.id}. Take it elsewhere with `astrid sessions pull {info.id}`.")


@app.command()
@synchronous
async def pull(
    session: SessionId,
    apply: Annotated[bool, typer.Option("--apply", help="Merge its changes into this folder.")] = False,
    yes: Annotated[bool, typer.Option("-y", "--yes", help="With --apply, do not ask about an unknown signer.")] = False,
) -> int:
    """Bring a session from the cluster's storage to this folder, with its changes in a worktree."""
    settings = await _settings()
    from astrid.host.cluster.connection import open_cluster
    from astrid.host.cluster.log import step_secrets
    from astrid.host.cluster.signing import UnknownSignerError
    from astrid.host.cluster.transfer import pull_session

    async with open_cluster(settings.cluster) as cluster:
        secrets = step_secrets(settings, cluster)  # a worker that holds one of this user's provider keys is trusted

        async def run(trusted: Collection[str] | None) -> None:
            async for line in pull_session(cluster, session, workspace(), trusted, secrets, apply=apply):
                say(line)

        try:
            await run(cluster.trusted)
        except UnknownSignerError as error:
            complain(f"{error} Add the key there if it is your worker's or your other machine's.")
            complain("Anyone who can write to the storage may have made this session, so read it before you use it.")
            if apply and not (yes or confirm("Merge its changes into this folder anyway?")):
                complain("Nothing was pulled. Without --apply, its files go to a worktree.")
                return 1
            await run(None)
    return 0


async def _settings() -> "Settings":
    from astrid import plugins
    from astrid.runtime.startup import login_settings

    return await login_settings(workspace(), plugins.load())
