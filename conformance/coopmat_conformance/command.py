"""`coopmat conform`: the same pytest run, with a progress bar in place of pytest's output."""

import enum
import os
from pathlib import Path
from typing import Annotated

import typer

from coopmat_conformance import TIMEOUT


class Level(enum.StrEnum):
    QUICK = "quick"
    FULL = "full"


def conform(
    device: Annotated[str | None, typer.Option(help="Such as cpu, cuda:0 or sim:sm_80.")] = None,
    target: Annotated[
        str | None, typer.Option(help="Check only that every kernel compiles for this target.")
    ] = None,
    level: Annotated[Level, typer.Option(help="How many cases to run.")] = Level.QUICK,
    json: Annotated[Path | None, typer.Option(metavar="FILE", help="Write the results.")] = None,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Write them as a page.")] = None,
    pattern: Annotated[
        str, typer.Option("-k", metavar="PATTERN", help="Choose cases by id, as pytest's -k does.")
    ] = "",
    jobs: Annotated[int, typer.Option(help="How many cases run at once.")] = 1,
    timeout: Annotated[float, typer.Option(help="Seconds after which a case has hung.")] = TIMEOUT,
    max_failures: Annotated[int, typer.Option(min=0, help="Stop after this many; 0 never.")] = 0,
) -> None:
    """Check that a device, or a target's compiler, gives right results."""
    # Imported here because `coopmat --help` loads this module.
    import pytest

    from coopmat_conformance.progress import Display

    options = {"device": device, "target": target, "level": level, "json": json, "page": html}
    options |= {"jobs": str(jobs), "case-timeout": str(timeout), "maxfail": str(max_failures)}
    arguments = [f"--{name}={value}" for name, value in options.items() if value is not None]
    # No project's settings or plugins may change what is checked.
    for name in ("PYTEST_ADDOPTS", "PYTEST_PLUGINS"):
        os.environ.pop(name, None)
    here = Path(__file__).parent
    alone = ["-c", os.devnull, f"--rootdir={here}", "--noconftest", "--disable-plugin-autoload"]
    quiet = ["-p", "no:terminal", "-p", "no:cacheprovider", "-s"]
    suite = [
        "-p",
        "coopmat_conformance.pytest_plugin",
        "--assert=plain",
        str(here / "test_suite.py"),
    ]
    status = pytest.main([*alone, *quiet, *suite, *arguments, "-k", pattern], [Display()])
    raise typer.Exit({pytest.ExitCode.OK: 0, pytest.ExitCode.USAGE_ERROR: 2}.get(status, 1))  # type: ignore[call-overload]
