"""`melrl view`."""

import argparse


def run(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="melrl view", description="Write pages for reading a run. Repeat it to follow one that is still going."
    )
    parser.add_argument("run", metavar="RUN", help="a run folder")
    parser.add_argument("--out", metavar="DIR", help="the folder for the pages (default: RUN/view)")
    options = parser.parse_args(arguments)

    from melrl.report import view

    print(f"Open {view(options.run, options.out).resolve().as_uri()}")
