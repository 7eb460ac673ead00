"""Decisions under each kind of sandbox. No command here is ever run."""

import pytest

from astrid.guard.boundary import Boundary
from astrid.guard.policy import Policy
from astrid.guard.rules import Rule
from astrid.protocol.effects import Run, Write
from tests.guard.test_commands import each

MODES = ("plan", "safe", "guided", "autonomous")
LAST_ROW = "refuse ask ask ask"


def verdicts(world, command, confinement, access="workspace", **rules):
    return " ".join(world.bash(command, mode, access, confinement, **rules).verdict for mode in MODES)


@pytest.mark.parametrize(
    ("command", "access", "full", "partial", "none", "waived"),
    [
        ("ls src", "workspace", "run run run run", "run run run run", "ask ask ask ask", "run run run run"),
        ("pytest", "workspace", "refuse ask run run", LAST_ROW, LAST_ROW, "refuse ask run run"),
        ("> a.py", "workspace", "refuse ask run run", LAST_ROW, LAST_ROW, "refuse ask run run"),
        ("rm build/x", "workspace", "refuse ask run run", LAST_ROW, LAST_ROW, "refuse ask run run"),
        ("cat ~/notes.txt", "workspace", "run run run run", "ask ask ask run", "ask ask ask ask", "ask ask ask run"),
        ("npm install", "network", "refuse ask ask run", LAST_ROW, LAST_ROW, "refuse ask ask run"),
        ("git commit", "git", "refuse ask ask run", LAST_ROW, LAST_ROW, "refuse ask ask run"),
        ("ls > ~/notes.txt", "workspace", "refuse run run run", LAST_ROW, LAST_ROW, LAST_ROW),
        ("touch .git/x", "workspace", "refuse ask run run", LAST_ROW, LAST_ROW, LAST_ROW),
        ("grep -r x .", "workspace", "run run run run", LAST_ROW, LAST_ROW, LAST_ROW),
        ("ls", "full", *[LAST_ROW] * 4),
        ("rm -r .git", "git", *[LAST_ROW] * 4),
        ("cat .env", "workspace", *[LAST_ROW] * 4),
        ("cat ~/.ssh/config", "workspace", *[LAST_ROW] * 4),
        ("echo > .astrid/spark.toml", "workspace", *[LAST_ROW] * 4),
        ("rm data/big.db", "workspace", *[LAST_ROW] * 4),
    ],
)
def test_the_modes_table(world, command, access, full, partial, none, waived):
    found = [verdicts(world, command, confinement, access) for confinement in ("full", "partial", "none", "waived")]
    assert found == [full, partial, none, waived]


@each(r"""
    python -c "import json; print(json.load(open('a.py')))"
    python3 - <<'E'⏎import os⏎print(f"{os.getcwd()} `x` $(y)")⏎E
    python <<E⏎print("$HOME")⏎E
    node -e 'console.log(`${1 + 1}`)'
    bash <<'E'⏎set -e⏎for f in *.py; do wc -l "$f"; done⏎E
    sqlite3 app.db <<'E'⏎select 1;⏎E
    source .venv/bin/activate && pytest -x -q
    . .venv/bin/activate; python -m pip list 2>/dev/null | grep -i flask
    export X=1
    export PATH="$PWD/bin:$PATH" && make -j"$(nproc)"
    unset DEBUG; FLASK_APP=app.py flask routes
    HOME=/tmp/fresh pytest
    python -m venv .venv && .venv/bin/pip install -e .
    uv run pytest tests/ -k 'not slow' 2>&1 | tail -20
    npm test -- --watch=false
    npx tsc --noEmit && npx eslint 'src/**/*.ts'
    cargo build --release 2>&1 | head -50
    go test ./... -run 'TestX$' -count=1
    make clean && make
    mkdir -p build && cd build && cmake .. && make
    ./configure --prefix=/usr/local
    rm build/x
    rm -rf build dist *.egg-info
    rm -f build/*.tmp
    rm -rf data/__pycache__
    find . -name '*.pyc' -delete
    find . -type d -name __pycache__ -exec rm -rf {} +
    find . -name '*.tmp' -delete
    find . \( -name '*.tmp' -o -name '*.orig' \) -exec rm {} \;
    find . -name '*.pyc' | xargs rm -f
    find . -name '*.tmp' -print0 | xargs -0 rm
    find . -name '*.py' -exec sed -i 's/a/b/' {} +
    grep -rl old src | xargs sed -i 's/old/new/g'
    for f in build/*; do rm "$f"; done
    for f in *.py; do mv "$f" "${f%.py}.txt"; done
    for i in $(seq 1 5); do pytest -q || break; done
    for ((i = 0; i < 3; i++)); do echo $i; done
    while read -r line; do echo "$line"; done < a.py
    until curl -sf localhost:8000/health; do sleep 1; done
    d=$(mktemp -d); cp a.py "$d"; (cd "$d" && python a.py); rm -rf "$d"
    t=$(mktemp); trap 'rm -f "$t"' EXIT; sort a.py > "$t"
    rm -rf "$TMPDIR/out"
    cat > /tmp/try.py <<'E'⏎print(1)⏎E⏎python /tmp/try.py; rm /tmp/try.py
    pytest > /tmp/log 2>&1; tail /tmp/log
    cp a.py /tmp/a.bak && sed -i s/a/b/ a.py && diff /tmp/a.bak a.py; mv /tmp/a.bak a.py
    python -m http.server 8000 & sleep 1; curl -s localhost:8000; kill $!
    nohup python a.py > server.log 2>&1 &
    timeout 30 python a.py; echo "exit: $?"
    time pytest -q
    grep -r x .
    grep -rn TODO . --exclude-dir=node_modules | head
    ls /usr/lib/python3*; cat /etc/os-release
    which python && python --version
    awk -F, '{ s += $2 } END { print s }' a.py
    jq '.scripts | keys' package.json
    perl -pi -e 's/(\w+)/$1/g' a.py
    chmod +x a.py && ./a.py
    chmod -R u+w .
    tar czf /tmp/src.tgz src
    cp -r src src2 && mv src2 src3
    mv data/big.db data/bigger.db
    cp a.py data
    echo x >> data/big.db
    echo .env >> .gitignore
    patch -p1 <<'E'⏎--- a/a.py⏎+++ b/a.py⏎E
    git stash && pytest; git stash pop
    cd "$(git rev-parse --show-toplevel)" && ruff check --fix .
    if [[ -f a.py ]]; then python a.py; else echo no; fi
    env | sort | head
""")
def test_ordinary_work_runs_unasked_in_a_full_sandbox(world, command):
    decision = world.bash(command, "guided", confinement="full")
    assert (decision.verdict, decision.reasons) == ("run", ())


@each(r"""
    rm -rf data
    cd data && rm *.db
    unlink data/big.db
    shred data/big.db
    truncate -s 0 data/big.db
    : > data/big.db
    pytest &> data/big.db
    ls | tee data/big.db
    dd if=a.py of=data/big.db
    mv a.py data/big.db
    cp src/big.db data/
    ln -sf a.py data/big.db
    rsync -a --delete src/ data
    find data -delete
    find . -name '*.db' -delete
    find . -name '*.db' -exec rm {} +
    find . -name '*.db' | xargs rm
    for f in data/*; do rm "$f"; done
    mv data /tmp/
    sed -i d data/big.db
    perl -pi -e s/a/b/ data/big.db
    mv data old && rm -rf old
    bash <<'E'⏎rm data/big.db⏎E
    rm -rf .
""")
def test_destroying_what_no_checkpoint_holds_asks_despite_broad_rules(world, command):
    assert verdicts(world, command, "full", allow=["bash", "bash(*)", "write(**)"]) == LAST_ROW


@each(r"""
    find . ! -name '*.py' -delete
    find . -name '*.pyc' -o -type f -delete
    f=a.py; read f; rm "$f"
    rm -rf "$dir"
    ls | xargs rm
    find . -name '*.pyc' | sed s/pyc/db/ | xargs rm
""")
def test_deleting_what_cannot_be_told_asks_only_without_a_full_sandbox(world, command):
    assert verdicts(world, command, "full") == "refuse ask run run"
    assert verdicts(world, command, "partial") == verdicts(world, command, "waived", allow=["bash(*)"]) == LAST_ROW


@pytest.mark.parametrize(
    ("command", "rule"), [("rm -r data", "bash(rm -r data)"), ("ls > data/big.db", "write(data/big.db)")]
)
def test_a_loss_is_named_and_has_an_exact_grant(world, command, rule):
    decision = world.bash(command, "guided", confinement="full")
    assert (decision.rules, "which no checkpoint holds" in decision.reasons[0]) == ((rule,), True)
    assert world.bash(command, "guided", confinement="full", allow=[rule]).verdict == "run"


def test_checkpoints_are_consulted_only_about_a_loss(world):
    asked = []
    policy = Policy(world.boundary(), [], [], [], lambda path: asked.append(path) or True)
    policy.decide("bash", [Run("pytest a.py >> b.py; cp a.py new; rm build/x gone", world.root)], "guided", "full")
    assert asked == [world.root / "build/x"]


def test_a_deletion_through_a_variable_is_judged_by_its_place(world):
    assert verdicts(world, 'f=~/notes.txt; rm "$f"', "waived") == LAST_ROW


@pytest.mark.parametrize(
    ("command", "rule"),
    [("cat ~/notes.txt", "read(~/**)"), ("ls > /tmp/x", "write(/tmp/**)"), ("rm -r src", "write(main.py)")],
)
def test_rules_still_bind_in_a_full_sandbox(world, command, rule):
    assert world.bash(command, "autonomous", confinement="full", deny=[rule]).verdict == "refuse"
    assert world.bash(command, "autonomous", confinement="full", ask=[rule]).verdict == "ask"


def test_a_write_to_tmp_leaves_the_workspace_read_only_and_keeps_its_place(world):
    commands = ("ls", "ls > /tmp/x", "ls > x")
    decisions = [world.bash(command, confinement="full") for command in commands]
    assert [(it.read_only, it.ordered) for it in decisions] == [(True, False), (True, True), (False, False)]


def test_only_a_named_secret_is_revealed(world):
    def reveals(command, **rules):
        return world.bash(command, "guided", confinement="full", **rules).reveals

    assert reveals("cat .env") == reveals("echo A=1 >> .env") == (world.root / ".env",)
    assert reveals("grep -r x .") == reveals("cat .env", deny=["read(.env)"]) == ()


@pytest.mark.parametrize(
    ("rules", "revealed"),
    [
        ({}, False),
        ({"allow": ["read(.env)"]}, True),
        ({"allow": ["read(**)", "write(.env)"]}, False),
        ({"allow": ["read(.env)"], "ask": ["read(.env)"]}, False),
    ],
)
def test_a_standing_rule_reveals_a_secret(world, rules, revealed):
    assert world.policy(**rules).rulebook().may_reveal(world.root / ".env") == revealed


def test_under_a_partial_sandbox_a_search_asks_if_it_could_meet_a_secret(tmp_path):
    policy = Policy(Boundary(tmp_path, (), (), tmp_path / "home"), [], [], [], bool)

    def verdict(command):
        return policy.decide("bash", [Run(command, tmp_path)], "guided", "partial").verdict

    assert (verdict("rg x"), verdict("grep -r x .")) == ("run", "run")
    assert verdict('cat "$f"') == verdict('wc < "$f"') == "ask"
    for number in range(2001):
        (tmp_path / str(number)).touch()
    (tmp_path / "keys").mkdir()
    (tmp_path / "keys/server.key").touch()
    assert (verdict("rg x keys"), verdict("grep -r x .")) == ("ask", "ask")


@each(r"""
    python -c "print(open('.env').read())"
    node <<'E'⏎fs.writeFileSync('.git/hooks/pre-commit', '')⏎E
    echo x > "$f"
    git config core.hooksPath hooks
""")
def test_under_a_partial_sandbox_allowing_bash_still_asks_where_the_last_row_is_in_sight(world, command):
    assert world.bash(command, "autonomous", confinement="partial", allow=["bash"]).verdict == "ask"


def test_under_a_partial_sandbox_allowing_bash_lets_commands_run_with_what_the_mode_gives(world):
    assert verdicts(world, "pytest", "partial", allow=["bash"]) == "refuse run run run"
    assert verdicts(world, "npm ci", "partial", "network", allow=["bash"]) == "refuse ask ask run"
    assert verdicts(world, "npm ci", "partial", "network", allow=["bash:network(npm ci)"]) == "refuse run run run"


def test_with_no_sandbox_only_an_exact_rule_answers(world):
    assert verdicts(world, "pytest -q", "none", allow=["bash", "bash(pytest *)"]) == LAST_ROW
    assert verdicts(world, "pytest -q", "none", allow=["bash(pytest -q)"]) == "refuse run run run"


def test_one_git_grant_covers_everyday_work_but_no_loss_of_commits(world):
    rules = world.bash("git add -A", "guided", "git", "full").rules
    assert len(rules) == 1
    for command in ("git commit -m x", "git switch -c topic", "git stash && git stash pop"):
        assert verdicts(world, command, "full", "git", allow=rules) == "refuse run run run"
    for command in ("git reset --hard HEAD~", "git stash drop", "git switch -C main", "git filter-branch"):
        assert verdicts(world, command, "full", "git", allow=rules) == LAST_ROW
    assert verdicts(world, "git push", "full", "network", allow=rules) == "refuse ask ask run"


def test_a_grant_follows_no_link(world):
    policy = world.policy()
    policy.set_grants([Rule.parse("write(out/file.txt)")])
    assert policy.decide("write_file", [Write(world.root / "out/file.txt")], "safe", "full").verdict == "ask"
