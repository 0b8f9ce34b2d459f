"""`python -m tests.chaos.sim.seeds` notes a seed that catches each planted bug, so that its test is quick."""

import json

from tests.chaos.sim.test_planted_bugs import ALL_BUGS, KNOWN_SEEDS, find_seed


def main():
    known = {bug: seed for bug, seed in json.loads(KNOWN_SEEDS.read_text()).items() if bug in ALL_BUGS}
    for bug in ALL_BUGS:
        if (seed := find_seed(bug)) is None:
            print(f"No seed catches {bug}.")
        else:
            known[bug] = seed
        KNOWN_SEEDS.write_text(json.dumps(known, indent=0, sort_keys=True) + "\n")  # it may be interrupted


if __name__ == "__main__":
    main()
