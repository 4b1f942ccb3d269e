"""What a command writes to stderr as its process ends."""

import subprocess
import sys
from importlib.util import find_spec

import pytest


@pytest.mark.skipif(not find_spec("triton"), reason="this build of torch has no Triton")
@pytest.mark.parametrize(
    ("statement", "last_line"),
    [("sys.exit('Stopped')", "Stopped"), ("1 / 0", "ZeroDivisionError: division by zero")],
)
def test_the_commands_error_is_not_followed_by_a_leak_report(statement, last_line):
    program = (
        "import sys, triton, oncofed.__main__ as entry_point; "
        f"entry_point.app = lambda **_: {statement}; entry_point.main()"
    )
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (result.returncode, result.stderr.splitlines()[-1]) == (1, last_line)
