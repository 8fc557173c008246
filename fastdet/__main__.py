"""Makes `python -m fastdet` and `torchrun -m fastdet` run the command line."""

from fastdet.cli.main import main

if __name__ == "__main__":
    main()
