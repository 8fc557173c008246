"""Builds the API reference from the docstrings, into build/api. Needs fastdet installed with its `docs` extra."""

import shutil
import warnings
from pathlib import Path

import pdoc
import pdoc.render

import fastdet

OUT = Path(__file__).resolve().parent.parent / "build" / "api"


def main() -> None:
    warnings.filterwarnings("error", module="pdoc")  # such as for an export that it cannot find
    # pdoc does not ask a module's __getattr__
    vars(fastdet).update(load=fastdet.load, patch=fastdet.patch, unpatch=fastdet.unpatch)
    shutil.rmtree(OUT, ignore_errors=True)
    pdoc.render.configure(docformat="google", footer_text=f"fastdet {fastdet.__version__}")
    # Some ops have the name of their module, which would otherwise get a page of its own.
    pdoc.pdoc("fastdet", "fastdet.plugins", r"!fastdet\.ops\.", output_directory=OUT)
    print(f"Wrote {OUT / 'index.html'}")


if __name__ == "__main__":
    main()
