"""One tiny package, `greet`, in the layout of each kind of registry. Each function gives files by their URL's path."""

import base64
import hashlib
import io
import json
import subprocess
import tarfile
import tempfile
import zipfile
from pathlib import Path


def zipped(files):
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return data.getvalue()


def tarred(files, compression="gz"):
    with tarfile.open(fileobj=(data := io.BytesIO()), mode=f"w:{compression}") as archive:
        for name, text in files.items():
            member = tarfile.TarInfo(name)
            member.size, member.mode = len(text.encode()), 0o755
            archive.addfile(member, io.BytesIO(text.encode()))
    return data.getvalue()


def sha256(data):
    return hashlib.sha256(data).hexdigest()


def wheel(name):
    info = f"{name}-1.0.dist-info"
    files = {
        f"{name}.py": "def main():\n    print('hello')\n",
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{info}/entry_points.txt": f"[console_scripts]\n{name} = {name}:main\n",
    }
    return zipped(files | {f"{info}/RECORD": "".join(f"{path},,\n" for path in [*files, f"{info}/RECORD"])})


def pypi():
    name, data = "greet-1.0-py3-none-any.whl", wheel("greet")
    page = f'<!DOCTYPE html><a href="/pypi/{name}#sha256={sha256(data)}">{name}</a>'
    return {f"/pypi/{name}": data, "/pypi/greet/index.html": page}


def npm(url, registry, name):
    """Its install script leaves a file, which shows whether the user's `ignore-scripts` held."""
    manifest = {"name": name, "version": "1.0.0", "bin": {"greet": "cli.js"}, "scripts": {"postinstall": "touch ran"}}
    data = tarred(
        {
            "package/package.json": json.dumps(manifest),
            "package/index.js": "module.exports = 'hello'\n",
            "package/cli.js": "#!/usr/bin/env node\nconsole.log('hello')\n",
        }
    )
    path = f"/{registry}/{name}/-/greet-1.0.0.tgz"
    integrity = f"sha512-{base64.b64encode(hashlib.sha512(data).digest()).decode()}"
    dist = {"tarball": url + path, "integrity": integrity, "shasum": hashlib.sha1(data).hexdigest()}
    listing = {
        "name": name,
        "dist-tags": {"latest": "1.0.0"},
        "versions": {"1.0.0": manifest | {"dist": dist}},
        "time": dict.fromkeys(("created", "modified", "1.0.0"), "2020-01-01T00:00:00.000Z"),
    }
    return {path: data, f"/{registry}/{name}": json.dumps(listing)}


def conda():
    index = {"name": "greet", "version": "1.0", "build": "0", "build_number": 0, "depends": [], "noarch": "generic"}
    files = {"info/index.json": json.dumps(index), "info/files": "bin/greet\n", "bin/greet": "#!/bin/sh\necho hello\n"}
    name, data = "greet-1.0-0.tar.bz2", tarred(files, "bz2")
    record = index | {"subdir": "noarch", "size": len(data), "sha256": sha256(data)}
    listings = {"noarch": {name: record}, "linux-64": {}, "linux-aarch64": {}}
    return {f"/conda/noarch/{name}": data} | {
        f"/conda/{subdir}/repodata.json": json.dumps({"info": {"subdir": subdir}, "packages": packages})
        for subdir, packages in listings.items()
    }


def crates(url):
    data = tarred(
        {
            "greet-1.0.0/Cargo.toml": '[package]\nname = "greet"\nversion = "1.0.0"\nedition = "2021"\n',
            "greet-1.0.0/src/lib.rs": 'pub const WORD: &str = "hello";\n',
        }
    )
    entry = {"name": "greet", "vers": "1.0.0", "deps": [], "cksum": sha256(data), "features": {}, "yanked": False}
    return {
        "/crates/config.json": json.dumps({"dl": f"{url}/crates/files"}),
        "/crates/gr/ee/greet": json.dumps(entry),
        "/crates/files/greet/1.0.0/download": data,
    }


def go():
    module, versions = "module example.test/greet\n", "/go/example.test/greet/@v"
    files = {"go.mod": module, "greet.go": 'package greet\n\nconst Word = "hello"\n'}
    return {
        f"{versions}/list": "v1.0.0\n",
        f"{versions}/v1.0.0.info": '{"Version": "v1.0.0"}',
        f"{versions}/v1.0.0.mod": module,
        f"{versions}/v1.0.0.zip": zipped({f"example.test/greet@v1.0.0/{name}": text for name, text in files.items()}),
    }


def maven():
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "Greet.java")
        source.write_text('package greet; public class Greet { public static String word() { return "hello"; } }')
        subprocess.run(["javac", source], check=True)
        jar = zipped({"greet/Greet.class": source.with_suffix(".class").read_bytes()})
    names = "<groupId>test</groupId><artifactId>greet</artifactId><version>1.0</version>"
    pom = f"<project><modelVersion>4.0.0</modelVersion>{names}</project>"
    return {"/maven/test/greet/1.0/greet-1.0.jar": jar, "/maven/test/greet/1.0/greet-1.0.pom": pom}
