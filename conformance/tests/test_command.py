import html.parser
import json
import os
import pty
import shlex
import signal
import subprocess
import sys

import pytest

SUITE = ("pytest", "--pyargs", "coopmat_conformance")
BEFORE, ATOMIC, AFTER = "control/while-loop", "atomic/i32/add-global", "math/f32/tanh"
THREE = ("-k", f"{BEFORE} or {ATOMIC} or {AFTER}")


def test_the_command_and_pytest_give_the_same_report(conform, python):
    options = "--device", "sim:generic-8", "-k", "while-loop or load-matrix"
    ours, theirs = conform(*options, "--jobs", 2), python(*SUITE, *options)
    assert (ours.code, theirs.code) == (0, 0)
    assert ours.outcomes == theirs.outcomes
    report = ours.report
    assert report["counts"] == {"passed": 1, "failed": 0, "unsupported": 2, "not_run": 0}
    assert (report["version"], report["device"]) == (1, "sim:generic-8")
    assert report["evidence"] == "simulated"
    assert {"coopmat", "coopmat-conformance", "python"} <= set(report["versions"])
    assert "2 unsupported" in theirs.text.splitlines()[-1]


@pytest.mark.parametrize("through", [("coopmat.cli", "conform"), SUITE])
def test_a_run_in_which_nothing_passes_fails(python, through):
    done = python(*through, "--device", "sim:generic-8", "-k", "load-matrix")
    assert (done.code, set(done.outcomes.values())) == (1, {"unsupported"})


def test_a_pattern_that_matches_nothing_fails(conform):
    done = conform("--device", "sim:generic", "-k", "no-such-case")
    assert done.code == 1
    assert "No case matches" in done.text


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (("--device", "cuda0"), "no installed plugin has the device 'cuda0'"),
        (("--device", "cpu", "--target", "host"), "not both"),
        (("--html", "missing/page.html"), "cannot write missing/page.html"),
        (("--jobs", "0"), "must be positive"),
        (("--timeout", "inf"), "at most a week"),
        (("--device", "sim:generic", "-k", "a and"), "-k"),
    ],
)
def test_bad_options_are_refused_without_a_traceback_or_a_report(conform, words, cause):
    done = conform(*words)
    assert (done.code, done.report) == (2, None)
    assert cause in done.text
    assert "Traceback" not in done.text


@pytest.mark.parametrize(("fault", "jobs"), [("crash", 1), ("crash", 2), ("hang", 1)])
def test_the_run_goes_on_after_a_crash_or_a_hang(broken, conform, fault, jobs):
    done = conform("--device", fault, *THREE, "--timeout", 4, "--jobs", jobs)
    assert done.outcomes == {BEFORE: "passed", ATOMIC: "failed", AFTER: "passed"}
    assert done.code == 1
    assert "in run" in done.report["cases"][1]["output"]  # the worker's traceback


def test_cases_after_the_last_failure_allowed_are_not_run(broken, conform):
    done = conform("--device", "crash", *THREE, "--max-failures", 1)
    assert done.outcomes == {BEFORE: "passed", ATOMIC: "failed", AFTER: "not_run"}


def test_the_command_that_a_failure_prints_reruns_that_case_alone(broken, conform):
    first = conform("--device", "in-markup", "-k", "global")
    case = next(case for case in first.report["cases"] if case["outcome"] == "failed")
    assert f"Rerun: {case['rerun']}" in first.text
    assert conform(*shlex.split(case["rerun"])[2:]).outcomes == {case["id"]: "failed"}


def test_an_interrupted_run_shows_progress_and_reports_what_it_did_not_run(broken, tmp_path):
    file, (screen, terminal) = tmp_path / "report.json", pty.openpty()
    command = [sys.executable, "-m", "coopmat.cli", "conform", "--device=slow", f"--json={file}"]
    with subprocess.Popen(
        [*command, *THREE],
        stdout=subprocess.DEVNULL,
        stderr=terminal,
        env=os.environ | {"TERM": "xterm"},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    ) as process:
        os.close(terminal)
        shown = b""
        while b"0:00:01" not in shown:
            shown += os.read(screen, 4096)
        process.send_signal(signal.SIGINT)
        assert process.wait(30) == 1
    os.close(screen)
    assert b"0/3" in shown
    assert json.loads(file.read_text())["counts"]["not_run"] == 3


def test_only_a_64_bit_type_that_the_table_lacks_makes_a_case_unsupported(broken, conform):
    done = conform("--device", "without-64-bits", "-k", "f64/add] or f32/add]")
    assert done.outcomes == {"arithmetic/f32/add": "passed", "arithmetic/f64/add": "unsupported"}


@pytest.mark.parametrize(
    ("target", "evidence", "outcome"),
    [
        ("dropped-c", "compiled", "passed"),
        ("bad-source", "compiled", "failed"),
        ("without-its-assembler", "none", "not_run"),
        ("generic", "emitted", "passed"),
    ],
)
def test_a_target_is_checked_by_its_assembler_alone(broken, conform, target, evidence, outcome):
    done = conform("--target", target, "-k", "fragment/f32-stays-f32")
    assert (done.report["device"], done.report["evidence"]) == (None, evidence)
    assert list(done.outcomes.values()) == [outcome]
    assert done.code == (outcome != "passed")


def test_the_page_stands_alone_draws_wrong_cells_and_keeps_names_as_text(broken, conform, tmp_path):
    done = conform("--device", "in-markup", "-k", "row/ and global/", "--html", "page.html")
    tags, links, words = [], [], []

    class Reader(html.parser.HTMLParser):
        def handle_starttag(self, tag, attributes):
            tags.append(tag)
            links.extend(value for name, value in attributes if name in ("href", "src"))

        def handle_data(self, data):
            words.append(data)

    Reader().feed((tmp_path / "page.html").read_text("utf-8"))
    assert words.count(done.report["description"]) == 2  # and a row has that name
    assert "<script>" in done.report["description"]
    assert "script" not in tags
    assert tags.count("svg") == done.report["counts"]["failed"] > 0
    assert links
    assert all(link.startswith("#") for link in links)


def test_other_runs_of_pytest_do_not_get_our_options(python):
    assert "unrecognized arguments: --device" in python("pytest", "--device=cpu").text
