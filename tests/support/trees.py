"""Folder trees as plain values, steps that change them, and rewinds with the default choices."""

import os
import stat
import subprocess


def picture(root):
    """Each entry's mode, with a file's bytes or a link's target."""
    seen = {}
    for folder, folders, files in os.walk(root):
        for name in folders + files:
            path = root / folder / name
            mode = path.lstat().st_mode
            content = os.readlink(path) if stat.S_ISLNK(mode) else path.read_bytes() if stat.S_ISREG(mode) else None
            seen[str(path.relative_to(root))] = mode, content
    return seen


async def accept(checkpoints, plan):
    return await checkpoints.restore(plan, {item.path for item in plan.items if item.chosen})


async def rewind(checkpoints, turn=0):
    return await accept(checkpoints, await checkpoints.plan(turn))


def sh(folder, script):
    env = {"PATH": os.environ["PATH"], "HOME": str(folder.parent)}
    subprocess.run(["sh", "-ec", script], cwd=folder, env=env, check=True, capture_output=True)


async def command(checkpoints, work, script, turn=1):
    async with checkpoints.step(turn, "call", script, None):
        sh(work, script)
    await checkpoints.steps()  # waits for the snapshot


async def edit(checkpoints, file, text, turn=1):
    async with checkpoints.step(turn, "call", "edit", (file,)):
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
    await checkpoints.steps()


async def actions(checkpoints, turn=0):
    return {item.path: item.action for item in (await checkpoints.plan(turn)).items}
