"""Writing a report's template as one self-contained HTML page, in which all text is escaped."""

import base64
import secrets
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2

from jgrpo.reporting import charts
from jgrpo.system import InputError, os_errors_as

_START = b"<title>jgrpo: "  # Identifies a file as a report, which may be overwritten.


def data_url(svg: bytes) -> str:
    return "data:image/svg+xml;base64," + base64.b64encode(svg).decode()


def differences(settings: Sequence[dict[str, Any]]) -> dict[str, list[Any]]:
    """Returns the values of each key in which these runs' settings differ."""
    keys = dict.fromkeys(key for own in settings for key in own)
    rows = {key: [own.get(key) for own in settings] for key in keys}
    return {key: row for key, row in rows.items() if row.count(row[0]) < len(row)}


def write_page(output: Path, template: str, **values: Any) -> None:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.globals |= {"color": charts.color, "nonce": secrets.token_hex(16)}
    page = templates.get_template(template).render(**values)
    with os_errors_as(InputError, f"cannot write {output}"):
        if output.exists() and not _is_a_report(output):
            raise InputError(f"{output} is not a report; remove it, or choose another --output")
        output.parent.mkdir(parents=True, exist_ok=True)
        # A text may hold half a surrogate pair.
        output.write_bytes(page.encode(errors="backslashreplace"))


def _is_a_report(path: Path) -> bool:
    with path.open("rb") as file:
        return _START in file.read(1024)
