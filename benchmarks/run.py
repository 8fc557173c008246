"""Runs one suite of benchmarks. `run.py SUITE --help` has its options, and fps.py times fastdet's own detectors.

Progress goes to stderr, the table to stdout, and the results to a file for publish.py. The exit status is 1 if fastdet
fails or two outputs differ. A missed target is shown, and is no failure.
"""

import argparse
import importlib
import sys
from collections.abc import Sequence
from pathlib import Path

sys.path.insert(1, str(Path(__file__).resolve().parent.parent))  # for tools

from harness import options, runner

SUITES = sorted(path.stem for path in Path(__file__).with_name("suites").glob("[!_]*.py"))


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("suite", choices=SUITES)
    name = parser.parse_args(arguments[:1]).suite
    module = importlib.import_module(f"suites.{name}")
    return runner.main(name, module.SUITE, options.parse(module.SUITE, module.__doc__, arguments[1:]))


if __name__ == "__main__":
    options.run_script(lambda: main(sys.argv[1:]))
