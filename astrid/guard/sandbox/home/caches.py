"""Points tools at caches that they may write."""

import os

CACHES = {"XDG_CACHE_HOME": "", "npm_config_cache": "npm", "UV_CACHE_DIR": "uv", "PIP_CACHE_DIR": "pip"}
CACHES |= {"GOCACHE": "go-build", "GRADLE_USER_HOME": "gradle", "YARN_CACHE_FOLDER": "yarn", "CCACHE_DIR": "ccache"}
# The user's own downloads serve, read-only, until a command fetches some for this workspace.
DOWNLOADS = {"CARGO_HOME": ("cargo", "registry"), "GOMODCACHE": ("go-modules", "cache")}


def cache_variables(cache: str, online: bool) -> dict[str, str]:
    used = {
        name: folder
        for name, (folder, sign) in DOWNLOADS.items()
        if online or os.path.isdir(f"{cache}/{folder}/{sign}")
    }
    return {name: os.path.join(cache, folder) for name, folder in (CACHES | used).items()}
