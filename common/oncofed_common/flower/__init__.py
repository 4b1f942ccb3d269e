"""The one adapter to Flower, and the only code that uses its private modules."""

import logging
import os

# Flower reads these on import, and calls home unless they are set.
os.environ["FLWR_TELEMETRY_ENABLED"] = "0"
os.environ["FLWR_DISABLE_UPDATE_CHECK"] = "1"
os.environ["FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION"] = "1"

# It logs a line per request otherwise, and resets its logger's level on import.
logging.getLogger("flwr").addFilter(lambda record: record.levelno >= logging.ERROR)

import flwr.common.logger  # noqa: E402

flwr.common.logger.FLOWER_LOGGER.handlers.clear()  # its errors join our own log
