"""Short for `run.py ops`."""

import sys

import run

if __name__ == "__main__":
    run.options.run_script(lambda: run.main(["ops", *sys.argv[1:]]))
