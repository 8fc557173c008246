#!/usr/bin/env bash
# Installs the libraries that fastdet patches, and SAHI, beside fastdet. By themselves they would ask for OpenCV's GUI build.
set -euo pipefail
pip install -q --no-compile transformers==5.27.1 addict fire opencv-python-headless polars psutil requests scipy shapely six \
  termcolor terminaltables yapf
pip install -q --no-compile --no-deps mmcv-lite==2.2.0 mmdet==3.3.0 mmengine==0.10.7 sahi==0.12.8 ultralytics==8.4.190 \
  ultralytics-thop
