"""Replays one case: `python -m deep_ep_conformance TARGET CASE`, as a failure prints it."""

import argparse
import json
import sys

from .buffers import Target
from .cases import Case
from .pool import RankFailure, RankPool
from .properties import Mismatch, check_case


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m deep_ep_conformance", description=__doc__)
    parser.add_argument("target", type=lambda text: Target(**json.loads(text)), help="as JSON")
    parser.add_argument("case", type=Case.from_json, help="as JSON")
    try:
        arguments = parser.parse_args()
    except KeyError as missing:
        parser.error(f"the case lacks {missing}.")
    with RankPool(arguments.case.num_ranks, arguments.target.device) as pool:
        try:
            check_case(pool, arguments.target, arguments.case)
        except (Mismatch, RankFailure) as failure:
            sys.exit(str(failure))
    print("The case passes.")


if __name__ == "__main__":
    main()
