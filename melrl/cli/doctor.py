"""`melrl doctor`."""

import argparse
import json
import logging

from melrl.errors import require


def run(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="melrl doctor",
        description="Check that this machine runs melrl correctly, on small random models and with no download.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("checks", nargs="*", metavar="CHECK", help="run only these, by their names in the table")
    add("--json", action="store_true", help="print JSON in place of a table")
    add("--devices", type=int, metavar="N", help="ranks for ddp and fsdp, also on a CPU (default: one for each GPU)")
    add("--vllm", metavar="PROGRAM", help="the vllm program, if it is in another environment")
    options = parser.parse_intermixed_args(arguments)

    from melrl.workflows.doctor import doctor

    logging.getLogger("melrl").setLevel(logging.WARNING)  # of its runs
    outcomes = doctor(options.checks, options.devices, options.vllm)
    table = "\n".join(
        f"{each.name:<18}{each.status:<9}{each.detail}".replace("\n", "\n" + " " * 27) for each in outcomes
    )
    print(json.dumps({"checks": [each._asdict() for each in outcomes]}, indent=1) if options.json else table)
    failed = [each.name for each in outcomes if each.status == "failed"]
    require(not failed, f"These checks failed: {', '.join(failed)}.")
