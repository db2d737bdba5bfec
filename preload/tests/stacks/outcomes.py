"""Runs rdma-core's tests, from the folder `tests`, and prints how each ended.

Takes the arguments of their run_tests.py. Tests of one vendor's hardware are left out.
$MODULES is a pattern that chooses among their files, such as "test_mr", inside the guest.
"""

import importlib
import os
import re
import sys
import unittest
from pathlib import Path

VENDORS = ("test_mlx5", "test_efa", "test_cuda")


def outcome(test: unittest.TestCase) -> str:
    result = unittest.TestResult()
    test.run(result)
    for _, trace in result.errors + result.failures:
        print(test.id(), trace, file=sys.stderr)
    if not result.wasSuccessful():
        return "failed"
    return "skipped" if result.skipped else "passed"


def run(suite: unittest.TestSuite) -> None:
    for test in suite:
        if isinstance(test, unittest.TestSuite):
            run(test)
        else:
            print(test.id(), outcome(test), flush=True)


if __name__ == "__main__":
    sys.path[:0] = [".", "tests"]
    importlib.import_module("args_parser").parser.parse_args()
    for file in sorted(Path("tests").glob("test_*.py")):
        if re.match(os.environ.get("MODULES", ""), file.stem) and not file.stem.startswith(VENDORS):
            module = importlib.import_module(f"tests.{file.stem}")
            run(unittest.defaultTestLoader.loadTestsFromModule(module))
