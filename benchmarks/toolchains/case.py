"""The form of a toolchain's case."""

from dataclasses import dataclass, field


class Step:
    """A command, its exit code and a part of its output as they are outside, and more arguments for `bash`.

    With `landlock_refuses`, it must fail there with that text and change no file. The run ends with it.
    """

    def __init__(self, command, code=0, says="", landlock_refuses="", **arguments):
        self.landlock_refuses = landlock_refuses
        self.command, self.code, self.says, self.arguments = command, code, says, arguments


@dataclass(frozen=True)
class Case:
    """In all its text, <URL> and <HOST> stand for the registry, <TOKEN> for its token and <HOME> for the home."""

    steps: list[Step | str]  # what is compared: run directly, or by the model
    installs: tuple[str, ...] = ()
    home: dict[str, str | bytes] = field(default_factory=dict)  # a file that starts with #! is executable
    project: dict[str, str] = field(default_factory=dict)  # committed to a new repository
    variables: dict[str, str] = field(default_factory=dict)
    keys: str = ""  # makes the keys that even the first commit needs
    before: str = ""  # what the user did earlier; $REMOTES is the folder that is served as <URL>/git
    after: str = ""  # what the user does afterwards, outside, with what the steps left
    landlock_remedy: str = ""  # what the user must run there before `after`. A result must quote it
    finish: str = ""  # stops the daemons of the scratch home
    unstable: tuple[str, ...] = ()  # files whose content differs between any two runs
    ignored: tuple[str, ...] = ()  # files whose names differ too
