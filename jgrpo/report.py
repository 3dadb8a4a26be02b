"""`python -m jgrpo.report`: write an HTML page about one or more runs."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from jgrpo.system.errors import exit_on_error
from jgrpo.workdir.comparison import is_comparison


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="python -m jgrpo.report",
        description="Write one HTML page with the curves, warnings, times and responses of runs, "
        "which may still be going.",
    )
    parser.add_argument(
        "workdirs", metavar="RUN", type=Path, nargs="+", help="a run's workdir, or one comparison's"
    )
    parser.add_argument(
        "--output", type=Path, help="the page (default: RUN/report.html; for several, report.html)"
    )
    parser.add_argument(
        "--groups", type=int, default=200, help="groups shown of each run (default: %(default)s)"
    )
    given = parser.parse_args(argv)
    with exit_on_error():
        # Imported late to keep --help fast.
        from jgrpo.reporting.comparison import write_comparison
        from jgrpo.reporting.page import write_report

        if len(given.workdirs) == 1 and is_comparison(given.workdirs[0]):
            print(write_comparison(given.workdirs[0], given.output))
        else:
            write_report(given.workdirs, given.output, given.groups)


if __name__ == "__main__":
    main()
