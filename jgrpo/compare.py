"""`python -m jgrpo.compare`: train several variants over several seeds, and report on them."""

from collections.abc import Sequence

from jgrpo.comparison.variants import parse_comparison
from jgrpo.system.errors import exit_on_error


@exit_on_error("interrupted; the same command resumes the comparison")
def main(argv: Sequence[str] | None = None) -> None:
    comparison = parse_comparison(argv)
    from jgrpo.comparison.runner import complete  # Imported late to keep --help fast.

    complete(comparison)


if __name__ == "__main__":
    main()
