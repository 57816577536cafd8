"""Words on the command line pick the rows whose names contain one, or "large", or "bridge"."""

import sys

from benchmarks.nnunet import bridge, folders

words = sys.argv[1:]
if words != ["bridge"]:
    folders.report(words)
if not words or "bridge" in words:
    print("\nnnU-Net's own predictor, with and without the bridge:\n")
    bridge.report()
