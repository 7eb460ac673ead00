"""The commands that no answer makes safe."""

from collections.abc import Sequence
from pathlib import Path

from astrid.guard.patterns import UNKNOWN
from astrid.guard.words import Folders, Word, expand, has_flag, operands, resolve

_DISK_TOOLS = ("mkfs", "mke2fs", "wipefs", "blkdiscard", "newfs")
DISKS = tuple(f"/dev/{name}" for name in ("sd", "hd", "vd", "xvd", "nvme", "mmcblk", "disk", "rdisk", "mapper", "dm-"))


def wipes(name: str, arguments: Sequence[Word], folders: Folders) -> bool:
    """Whether it erases a disk, the home folder, a folder above that, or all that one of them holds."""
    if name.startswith(_DISK_TOOLS):
        return any(not word.known or "/dev/" in word.text for word in arguments)
    if name == "diskutil":
        return any(word.text.lower().startswith(("erase", "zerodisk", "secureerase")) for word in arguments[:1])
    finds_all = name == "find" and has_flag(arguments, "-delete") and len(operands(arguments)) == 1
    if not finds_all and not (name == "rm" and has_flag(arguments, "-r -R --recursive")):
        return False
    home = Path.home().resolve()
    named = {resolve(word, folder, follow=False) for word in operands(arguments) for folder in folders}
    for vital in (home, *home.parents):
        held = {resolve(word, "/", follow=False) for word in expand(Word("", UNKNOWN, f"{vital}/*"), folders)}
        if str(vital) in named or (len(held) > 1 and held <= named):
            return True
    return False
