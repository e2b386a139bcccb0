"""A pytest plugin for machines without xdist: `--shard=2/8` runs the third test of every eight."""


def pytest_addoption(parser):
    parser.addoption("--shard", default="0/1", metavar="INDEX/COUNT")


def pytest_collection_finish(session):
    index, count = map(int, session.config.getoption("shard").split("/"))
    session.items[:] = session.items[index::count]


def pytest_runtest_logreport(report):
    """Show a failure at once: a run that is ended for time never reaches pytest's summary."""
    if report.failed:
        print(f"\n{report.longreprtext}", flush=True)
