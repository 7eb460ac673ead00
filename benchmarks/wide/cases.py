"""What is timed, in order: later cases use what earlier ones leave. `World.fill` fills in the {placeholders}."""

PATCH = "*** Begin Patch\n*** Update File: code.py\n@@\n-def f2(a):\n+def second(a):\n*** End Patch"

# A label's first word is the tool's name.
TOOLS = {
    "bash first": {"command": "touch first"},
    "bash writes": {"command": "touch second"},
    "bash prints the log": {"command": "cat big.log"},
    "read_file": {"file_path": "big.log"},
    "write_file": {"file_path": "code.py", "content": "{code}"},
    "read_file code": {"file_path": "code.py"},
    "edit_file": {"file_path": "code.py", "old_string": "def f1(a)", "new_string": "def first(a)"},
    "edit_file everywhere": {"file_path": "code.py", "old_string": "a +", "new_string": "a -", "replace_all": True},
    "apply_patch": {"input": PATCH},
    "read_file notebook": {"file_path": "book.ipynb"},
    "edit_notebook": {"file_path": "book.ipynb", "cell": 1, "source": "print(2)"},
    "read_file PDF": {"file_path": "book.pdf"},
    "read_file PDF's last page": {"file_path": "book.pdf", "offset": "{pages}"},
    "glob": {"pattern": "**/*.py"},
    "grep rare": {"pattern": "needle"},
    "grep common": {"pattern": "total"},
    "grep the log": {"pattern": "needle", "path": "big.log"},
    "grep files": {"pattern": "total", "output": "files"},
    "grep count": {"pattern": "total", "output": "count"},
    "grep count in the log": {"pattern": "INFO", "path": "big.log", "output": "count"},
    "grep context": {"pattern": "NEEDLE", "context": 3, "case_insensitive": True, "glob": "*.py"},
    "list_directory": {},
    "outline": {"path": "code.py"},
    "outline folder": {"path": "packages"},
    "bash background": {"command": "cat big.log; sleep 600", "background": True},
    "job_wait": {"id": 1, "until": "needle"},
    "job_output": {"id": 1},
    "job_stop": {"id": 1},
    "bash tty": {"command": "while read -p '> ' name; do tail -n 5000 $name; done", "tty": True},
    "job_input": {"id": 2, "text": "big.log"},
    "job_stop tty": {"id": 2},
    "propose_checks refused": {"commands": ["true"]},
    "web_fetch": {"url": "http://{host}/page.html"},
    "web_search": {"query": "totals"},
    "task": {"description": "Look", "prompt": "Look around"},
    "list_agents": {},
    "agent_status": {"id": "1"},
    "send_message refused": {"to": "1", "message": "Hello"},
    "checkpoint_list": {},
    "checkpoint_diff": {},
    "worktree_diff": {"name": "{tree}"},
    "worktree_list": {},
    "worktree_apply": {"name": "{tree}"},
    "skill": {"skill": "skill-0"},
    "search_history": {"query": "total wrong"},
    "memory": {"action": "remember", "text": "Totals add."},
    "spark": {"action": "read"},
    "todo": {"items": [{"text": "Add", "status": "done"}]},
    "ask_user": {"question": "Which?", "options": ["this", "that"]},
    "query_metrics": {},
    "system_health": {},
    "schedule_wakeup": {"delay": 3600, "prompt": "Look again"},
    "schedule_job": {"name": "daily", "prompt": "Look again", "every": "1d"},
    "list_schedules": {},
    "scheduler_health": {},
    "find_tools": {"query": "jobs"},
    "use_tool": {"name": "list_agents"},
    "enter_plan_mode": {"reason": "It is large"},
    "present_plan": {"plan": "```python\n{code}```"},
}

COMMANDS = """
/mode autonomous; /help; /diff; /rewind; /rewind 1 code; /agents; /jobs; /background; /worktrees; /memory
/model; /login; /spark; /permissions; /theme; /trust; /hooks; /mcp; /config; /cost; /context; /status; /tools; /audit
/effort; /vim off; /add-dir; /skills; /pause; /pause off; /queue Go on; /btw What is left?; /dashboard; /detach
/diff HEAD; /commit; /goal --until true; /goal; /goal clear; /attempts 2 Look around
/doctor; /rename Totals; /export; /copy; /resume; /fork; /clear; /init; /review; /plan; /compact; /summary; /exit
"""

# The first rewind is incomplete, and exits with 3, as it cannot take back what the session did to git's own data.
SUBCOMMANDS = """
sessions list; sessions search total; sessions rename {session} Sums; sessions show {session}
sessions list --all --json; sessions export {session}; sessions export {session} --format html
sessions export {session} --format atif; sessions logs {session}; sessions send {session} Again; sessions wait {session}
attach; sessions approve {session} refused; sessions deny {session} refused; sessions stop {session}
sessions adopt nowhere refused
sessions export {session} --format json; sessions delete 000000000001; agents; doctor; config; config set theme light
audit list; audit show 1; audit verify; schedule add --every 1d nightly Look; schedule list; schedule pause nightly
schedule resume nightly; schedule run --once; schedule remove nightly; mcp add local -- python {mcp}; mcp list
mcp login local refused; mcp remove local; capsule install --yes capsule; capsule list; capsule remove notes
rewind --yes --turn 1 --only code incomplete; worktrees diff {tree}; worktrees list; worktrees apply {tree}
rewind --yes; worktrees discard --yes {tree}; login anthropic; logout anthropic; completion bash; demo
sessions cleanup --yes
"""


def listed(table):
    """A case that ends in `refused` times a refusal: what it acts on cannot be set up here."""
    return [case.strip() for line in table.split("\n") for case in line.split(";") if case]
