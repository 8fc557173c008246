"""Times MMDetection's models on compiled mmcv, with and without `fastdet.patch()`.

Each runs on the same weights and image both ways, and must give the same result before it is timed. Nothing is
downloaded. docs/benchmarks.md has an environment with compiled mmcv.
"""

import hosts
from harness.options import run_script

if __name__ == "__main__":
    run_script(lambda: hosts.main(("mmdet",), __doc__))
