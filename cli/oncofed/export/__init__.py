"""`oncofed export`: a finished model for other runtimes."""

import os

# ONNX Runtime reads this as it starts, and calls home unless it is set.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
