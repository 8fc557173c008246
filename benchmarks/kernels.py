"""Short for `run.py kernels`."""

import sys

import run

if __name__ == "__main__":
    run.options.run_script(lambda: run.main(["kernels", *sys.argv[1:]]))
