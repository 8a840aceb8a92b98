"""The exporter on its own: `python export/export_onnx.py efficientnet_b4 --out DIR`.

The same as `harness export`, with the same options.
"""

import sys

from harness.cli.main import main

if __name__ == "__main__":
    sys.argv.insert(1, "export")
    main()
