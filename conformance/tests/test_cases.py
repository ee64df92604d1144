import re

import pytest

import coopmat as cm
from coopmat.ops import kernels
from coopmat_conformance import cases
from coopmat_conformance.runner import Runner


@pytest.mark.parametrize("target", cm.targets(), ids=str)
def test_ids_are_distinct_and_fit_a_pattern_and_quick_has_every_row(target):
    found = cases.of(target)
    assert len({case.id.lower() for case in found}) == len(found)
    assert all(re.fullmatch(r"[\w.:+/-]+", case.id) for case in found)
    assert {case.row for case in found if case.quick} - {None} == set(target.by_instruction)


def test_only_the_cases_of_rows_depend_on_the_table():
    one, other = ([c.id for c in cases.of(cm.target(t)) if not c.row] for t in ("host", "sm_80"))
    assert one == other


def test_full_has_thousands_of_cases_on_sm_80():
    assert len(cases.of(cm.target("sm_80"))) >= 2000


def test_the_cases_of_split_products_do_split(monkeypatch):
    step, joins = kernels.join.step, []
    monkeypatch.setattr(kernels.join, "step", lambda *given: joins.append(given) or step(*given))
    runner = Runner(None, "generic")
    names = [name for name, case in runner.cases.items() if "split" in name and case.quick]

    for name in names:
        joins.clear()
        assert (runner.run(name).outcome, bool(joins)) == ("passed", True), name
    assert names
