"""Installs each tool into an empty home, as its users do, and keeps that home for later runs.

This is the only part of the campaign that reaches beyond loopback.
"""

import os
import shutil
import subprocess
from dataclasses import dataclass


@dataclass(frozen=True)
class Install:
    script: str = ""  # runs with HOME set to the empty home
    apt: str = ""  # the Debian packages that it needs
    path: str = ""  # the folder under the home that it adds to PATH


def pipx(name):
    return Install(f"/usr/bin/pipx install {name}", "pipx", ".local/bin")


def npm(name, then="true", apt=""):
    return Install(f"npm install --global --prefix ~/.npm-global {name} && {then}", apt, ".npm-global/bin")


def conda(name, packages, then="true", apt=""):
    create = f"micromamba create -qy -p ~/micromamba/envs/{name} -c conda-forge {packages}"
    return Install(f"{create} && {then}", apt, f"micromamba/envs/{name}/bin")


# Playwright's own download is replaced by Debian's Chromium, at the place where Playwright looks.
PLACE_BROWSER = """
browser=$(NODE_PATH=~/.npm-global/lib/node_modules node -p "require('playwright').chromium.executablePath()")
mkdir -p "$(dirname "$browser")" && ln -s /usr/lib/chromium/chromium "$browser"
""".strip()
WARM_GO_CACHE = "go telemetry off && go build testing testing/internal/testdeps && go vet testing"
MAVEN_PLUGINS = " ".join(f"libmaven-{name}-plugin-java" for name in ("compiler", "resources", "jar", "install"))

INSTALLS = {
    "uv": pipx("uv"),
    "poetry": pipx("poetry"),
    "pre-commit": pipx("pre-commit"),
    "pnpm": npm("pnpm"),
    "yarn": npm("yarn"),
    "playwright": npm("playwright", PLACE_BROWSER, "chromium"),
    "micromamba": Install('install -D "$(command -v micromamba)" ~/.local/bin/micromamba', path=".local/bin"),
    "rust": conda("rust", "rust", apt="gcc"),
    "go": conda("go", "go-nocgo", WARM_GO_CACHE),
    "gradle": conda("gradle", "--no-deps gradle", apt="default-jdk-headless"),
    "maven": Install(apt=f"maven default-jdk-headless libsurefire-java junit4 {MAVEN_PLUGINS}"),
    "cmake": Install(apt="cmake make gcc ccache"),
    "gpg": Install(apt="gpg gpg-agent"),
}


def install(name, cache):
    """Many tools record where they were installed, so this happens at the path that the runs use."""
    wanted, home, kept = INSTALLS[name], cache / "home", cache / "installed" / name
    _apt(wanted.apt.split())
    if kept.exists():
        return
    print(f"Installing {name}.", flush=True)
    remove(home)
    home.mkdir(parents=True)
    environment = {key: value for key, value in os.environ.items() if not key.startswith(("XDG_", "PIPX_", "GO"))}
    environment |= {
        "HOME": str(home),
        "PATH": f"{home / wanted.path}:{os.environ['PATH']}",
        "MAMBA_ROOT_PREFIX": str(cache / "downloads"),
        "npm_config_cache": str(cache / "downloads/npm"),
        "npm_config_update_notifier": "false",
        "PIP_NO_CACHE_DIR": "1",
    }
    done = subprocess.run(["bash", "-ec", wanted.script], cwd=home, env=environment, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"Could not install {name}:\n{done.stdout}{done.stderr}")
    kept.parent.mkdir(exist_ok=True)
    home.rename(kept)


def unpack(name, cache):
    """Put an installed tool in the home. Hard links make that quick."""
    subprocess.run(["cp", "-al", f"{cache}/installed/{name}/.", cache / "home"], check=True)


def remove(folder):
    if folder.exists():
        # Go's module cache, for one, is read-only.
        subprocess.run(["find", folder, "-type", "d", "!", "-perm", "-700", "-exec", "chmod", "u+rwx", "{}", ";"])
        shutil.rmtree(folder)


def _apt(packages):
    if packages and subprocess.run(["dpkg", "--status", *packages], capture_output=True).returncode:
        command = ["apt-get", "install", "-qqy", "--no-install-recommends", *packages]
        if os.getuid():
            raise SystemExit(f"First run: sudo {' '.join(command)}")
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
