"""Node's package managers, and Playwright."""

import json

from benchmarks.toolchains.case import Case, Step

NPMRC = "registry=<URL>/npm/\nignore-scripts=true\nupdate-notifier=false\naudit=false\nfund=false\n"
PRIVATE = "@corp:registry=<URL>/private/\n//<HOST>/private/:_authToken=<TOKEN>\n"
PROJECT = {
    "package.json": json.dumps({"name": "app", "version": "1.0.0", "license": "MIT", "scripts": {"test": "greet"}}),
    ".gitignore": "node_modules\n",
}
BROWSE = """
const server = require('http').createServer((_, response) => response.end('<h1>hello</h1>'))
server.listen(0, '127.0.0.1', async () => {
  const args = ['--no-proxy-server', '--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1']
  const browser = await require('playwright').chromium.launch({ channel: 'chromium', args })
  const page = await browser.newPage()
  await page.goto(`http://127.0.0.1:${server.address().port}`)
  console.log(await page.textContent('h1'))
  await page.screenshot({ path: 'page.png' })
  await browser.close()
  server.close()
})
"""

CASES = {
    "npm": Case(
        home={".npmrc": NPMRC + "prefix=<HOME>/.npm-global\n"},
        project=PROJECT,
        steps=[
            "npm install greet",
            "npm ci --offline && npm test > out.txt",
            "npm install --global greet && ~/.npm-global/bin/greet >> out.txt",
            Step("npm install absent", 1, "E404"),
        ],
        after="node_modules/.bin/greet",
    ),
    "npm-private": Case(
        home={".npmrc": NPMRC + PRIVATE},
        project=PROJECT,
        steps=["npm install @corp/greet", "npx greet > out.txt"],
        after="npm test",
    ),
    "pnpm": Case(
        installs=("pnpm",),
        home={".npmrc": NPMRC, ".config/pnpm/config.yaml": "updateNotifier: false\nignoreScripts: true\n"},
        project=PROJECT,
        steps=[
            "pnpm add greet",
            "pnpm test && pnpm exec greet > out.txt",
            "rm -r node_modules && pnpm install --frozen-lockfile --offline",
            "pnpm store path >> out.txt",
            "pnpm dlx greet >> out.txt",
        ],
        after="pnpm add --save-dev greet && pnpm test",
        landlock_remedy="pnpm install --force",
        unstable=("node_modules/.modules.yaml", "node_modules/.pnpm-workspace-state*"),
    ),
    "yarn": Case(
        installs=("yarn",),
        home={
            ".npmrc": NPMRC,
            ".yarnrc": 'registry "<URL>/npm/"\ndisable-self-update-check true\nignore-scripts true\n',
        },
        project=PROJECT,
        variables={"NO_PROXY": "127.0.0.1"},  # Yarn would take HTTPS_PROXY for plain HTTP too
        steps=[
            "yarn add greet",
            "yarn --silent test > out.txt",
            "rm -r node_modules && yarn install --frozen-lockfile --offline",
        ],
        after="yarn check --integrity",
    ),
    "playwright": Case(
        installs=("playwright",),
        project={"browse.js": BROWSE},
        variables={"NODE_PATH": "<HOME>/.npm-global/lib/node_modules"},
        steps=["playwright --version > out.txt", "node browse.js >> out.txt"],
    ),
}
