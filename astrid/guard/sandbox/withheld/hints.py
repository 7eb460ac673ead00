"""Tells the model when a failure looks like the sandbox's doing, and what to ask for."""

import os
import re

from astrid.guard.sandbox.plan import Launch

_REFUSED = ("read-only file system", "operation not permitted", "permission denied", "resource busy", "erofs")
_OFFLINE = (
    *("network is unreachable", "could not resolve", "couldn't resolve", "name resolution", "failed to connect"),
    *("couldn't connect", "connection refused", "eai_again", "enotfound", "enetunreach", "econnrefused", "dns error"),
    *("name or service not known", "nodename nor servname", "no such host", "dial tcp"),
)
# Some of these fail without a word.
_GIT_WRITE = (
    r"(?m)(?:^|[;&|(])\s*git(?: +-[Cc] +\S+| +--\S+)* +(?:add|am|checkout|cherry-pick|commit|merge|mv|rebase|reset"
    r"|restore|revert|rm|switch|stash(?! +(?:list|show)))(?![\w-])"
)


def hint(command: str, output: str, launch: Launch, user_home: str, workspace: str) -> str:
    text, access = output[-8000:].lower(), launch.access
    refusals = [line for line in text.splitlines() if any(sign in line for sign in _REFUSED)]
    if access == "workspace" and (any(".git/" in line for line in refusals) or re.search(_GIT_WRITE, command)):
        return 'The sandbox keeps .git read-only. To change it, call again with access "git".'
    if launch.masked:  # the list of masked files explains these
        signs = {"resource busy", *(os.path.basename(path).lower() for path in launch.masked)}
        refusals = [line for line in refusals if not any(sign in line for sign in signs)]
    if access != "network" and any(sign in text for sign in _OFFLINE):
        return 'The sandbox cannot reach the network or the host\'s ports. If needed, call again with access "network".'
    if refusals:
        return (
            "The sandbox may have stopped this: it writes only to the workspace and $TMPDIR, and never to git's or "
            'an agent\'s configuration. If it must, call again with access "full".'
        )
    missing = [
        line.replace(workspace.lower(), "")
        for line in text.splitlines()
        if "no such file" in line or "nonexistent" in line
    ]
    if any(user_home.lower() in line or " /" in line or "'/" in line for line in missing):
        return 'The sandbox shows only the workspace, the system and toolchains. For more, call with access "full".'
    return ""
