def pytest_addoption(parser):
    group = parser.getgroup("fuzz", "the fuzzer, if tests/fuzz is named on the command line")
    group.addoption("--fuzz", metavar="[FIRST:]STOP", help="fuzz the seeds from FIRST, or 0, up to STOP")
    group.addoption("--fuzz-trace-only", action="store_true", help="compile our programs, but not XLA's, and run none")
    group.addoption("--fuzz-no-shrink", action="store_true", help="print a failing function as it was drawn")
