"""The report as one HTML page. The template escapes every name, and the page runs no script."""

from __future__ import annotations

import collections

import jinja2

from coopmat_conformance.results import Report, Result, spans, tally

_MOST_PICTURES = 200


def render(report: Report) -> str:
    families: dict[str, list[Result]] = collections.defaultdict(list)
    matrix: dict[tuple[str, str], list[Result]] = collections.defaultdict(list)
    for result in report.cases:
        parts = result.id.split("/")
        families[parts[0]].append(result)
        if result.row is not None:
            matrix[result.row, parts[2]].append(result)
    failed = [result for result in report.cases if result.outcome == "failed"]
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("coopmat_conformance", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    return templates.get_template("page.html").render(
        report=report,
        families=families,
        matrix=dict(matrix),
        columns=list(dict.fromkeys(column for _, column in matrix)),
        failed=failed,
        most_pictures=_MOST_PICTURES,
        tally=tally,
        spans=spans,
    )
