"""What 200 skills add to a headless turn and to its first request. Run: python -m benchmarks.skills"""

import time

from benchmarks.scratch import scratch
from tests.support.model import Say

SKILL = "---\nname: skill-{0}\ndescription: {1}\n---\n{2}"


def install_skills(home, count):
    for number in range(count):
        folder = home / f".claude/skills/skill-{number}"
        folder.mkdir(parents=True)
        (folder / "SKILL.md").write_text(SKILL.format(number, "Does a thing. " * 20, "Take a step.\n" * 400))


def main():
    with scratch() as bare, scratch() as full:
        install_skills(full.project.parent / "home", 200)
        places = {"no skills": (bare, []), "200 skills": (full, [])}
        for _ in range(6):
            for place, seconds in places.values():
                place.server.respond = lambda _: Say("done")
                began = time.perf_counter()
                place.astrid("-p", "go")
                seconds.append(time.perf_counter() - began)
        for name, (place, seconds) in places.items():
            print(f"{name}: best of 6 {min(seconds) * 1000:.0f} ms, request {place.server.requests[0].size:,} bytes")


if __name__ == "__main__":
    main()
