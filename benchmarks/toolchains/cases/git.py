"""Git with the user's hooks and signing, and pre-commit."""

from benchmarks.toolchains.case import Case, Step
from benchmarks.toolchains.cases.python import PIP_SETTINGS
from benchmarks.toolchains.packages import wheel
from benchmarks.toolchains.runs import IDENTITY


def git(command, code=0, says=""):
    return Step(command, code, says, access="git")


HOOKS = {
    ".githooks/pre-commit": "#!/bin/sh\n! git diff --cached | grep '^+WIP'\n",
    ".githooks/commit-msg": "#!/bin/sh\nprintf '\\nChecked: yes\\n' >> \"$1\"\n",
}
# A colleague has pushed a branch. It changes a file that astrid protects, and one outside `app`.
COLLEAGUE = """
git init -q --bare $REMOTES/app.git; git remote add origin <URL>/git/app.git; git push -qu origin main
git switch -qc next; echo new > lib/b.txt; echo new > .claude/notes.md; git commit -qam next
git push -q origin next; git switch -q main; git branch -qD next; git branch -qdr origin/next
"""
SSH_SIGNING = """[commit]
gpgsign = true
[user]
signingKey = ~/.ssh/id_ed25519
[gpg]
format = ssh
[gpg "ssh"]
allowedSignersFile = ~/.ssh/allowed_signers
"""
HISTORY = """
{ git log --all --topo-order --format='%H %D %B'; git status --short --branch; git config --local --list
git stash list; git -C ~/../remotes/app.git log next --format='%H %s'; } > history.txt; git fsck
"""
# This build backend hands over a finished wheel, so that the registry need not serve setuptools.
HOOK_REPOSITORY = {
    "hooks/.pre-commit-hooks.yaml": "- {id: check, name: check, entry: check, language: python}\n",
    "hooks/pyproject.toml": '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n',
    "hooks/backend.py": "import shutil\ndef build_wheel(folder, *_, **__):\n"
    "    shutil.copy(name := 'check-1.0-py3-none-any.whl', folder)\n    return name\n",
    "hooks/check-1.0-py3-none-any.whl": wheel("check"),
}
PRE_COMMIT = """repos:
- repo: <URL>/git/hooks.git
  rev: v1
  hooks: [{id: check, verbose: true}]
- repo: local
  hooks: [{id: wip, name: wip, language: pygrep, entry: WIP, files: txt$}]
"""

CASES = {
    "git": Case(
        home=HOOKS
        | {
            ".gitconfig": IDENTITY + "[core]\nhooksPath = ~/.githooks\n[include]\npath = ~/.config/git/more\n",
            ".config/git/more": "[alias]\nsave = commit --all --message\n",
        },
        project={"app/a.txt": "old\n", "lib/b.txt": "old\n", ".claude/notes.md": "old\n"},
        before=COLLEAGUE,
        steps=[
            git("git fetch"),
            git("(cd app && git switch next)"),
            git("echo WIP > app/a.txt && git commit -am unfinished", 1, "+WIP"),
            git("git stash && git stash pop"),
            git("echo done > app/a.txt && git save finished"),
            git("git push"),
            git("git switch main && git merge --no-ff --no-edit next"),
        ],
        after=HISTORY,
    ),
    "git-ssh": Case(
        home={".gitconfig": IDENTITY + SSH_SIGNING},
        keys="mkdir -m 700 ~/.ssh; ssh-keygen -q -t ed25519 -N '' -f ~/.ssh/id_ed25519\n"
        "echo ada@example.test $(cat ~/.ssh/id_ed25519.pub) > ~/.ssh/allowed_signers",
        steps=[git("echo more >> README.md && git commit -am signed")],
        after="git verify-commit HEAD",
    ),
    "git-gpg": Case(
        installs=("gpg",),
        home={".gitconfig": IDENTITY + "[commit]\ngpgsign = true\n"},
        keys="gpg --batch --passphrase '' --quick-generate-key 'Ada <ada@example.test>' ed25519",
        steps=[git("echo more >> README.md && git commit -am signed"), git("git tag --sign -m one v1")],
        after="git verify-commit HEAD && git verify-tag v1",
        finish="gpgconf --kill all",
    ),
    "pre-commit": Case(
        installs=("pre-commit",),
        home=PIP_SETTINGS | HOOK_REPOSITORY,
        project={".pre-commit-config.yaml": PRE_COMMIT},
        variables={"VIRTUALENV_NO_PERIODIC_UPDATE": "1"},
        before="(cd ~/hooks; git init -q; git add -A; git commit -qm one; git tag v1\n"
        "git clone -q --bare . $REMOTES/hooks.git); pre-commit install --install-hooks",
        steps=[
            "pre-commit run --all-files | grep -v duration > out.log",
            git("echo WIP > a.txt && git add a.txt && git commit -m unfinished", 1, "a.txt:1:WIP"),
            git("echo done > a.txt && git commit -am finished"),
            "pre-commit clean && pre-commit run --all-files",
        ],
        after="git log --format='%H %s' > history.log",
    ),
}
