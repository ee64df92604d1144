import json

import coopmat as cm


def test_a_target_s_table_has_a_line_for_each_instruction(coopmat):
    lines = coopmat("targets", "generic").out.splitlines()
    for spec in cm.target("generic").mma:
        (line,) = (line for line in lines if line.split()[-1:] == [spec.instruction])
        assert line.split()[:4] == [str(x) for x in (spec.shape, spec.a, spec.b, spec.acc)]


def test_the_json_of_a_target_is_the_whole_target(coopmat):
    text = coopmat("targets", "generic", "--json").out
    assert cm.Target.model_validate_json(text).model_dump() == cm.target("generic").model_dump()


def test_a_misspelt_target_is_one_message_with_the_nearest(coopmat):
    done = coopmat("targets", "generik")
    assert (done.code, done.out) == (1, "")
    assert "Did you mean generic?" in done.err


def test_what_is_broken_is_listed_beside_what_works_and_names_stay_text(installed):
    run = installed(
        """
        [coopmat]
        extra = extra
        gone = no_such_module
        """,
        """
        import coopmat as cm
        from coopmat.sdk import hookimpl

        COOPMAT_API = 1

        class Backend:
            @hookimpl
            def coopmat_table(self):
                return cm.Target(
                    name="[/x]", description="[red]:smile:", lanes=1, mma=(), shared_bytes=1
                )

        @hookimpl
        def coopmat_targets():
            return ["[/x]", "faulty"]

        @hookimpl
        def coopmat_devices():
            return ["unplugged"]

        @hookimpl
        def coopmat_backend(name):
            return 1 / 0 if name == "faulty" else Backend() if name == "[/x]" else None
        """,
    )
    data = json.loads(run("targets", "--json").out)
    assert set(data["broken"]) == {"plugin gone", "target faulty", "device unplugged"}
    assert [device["name"] for device in data["devices"]] == ["sim:generic"]
    done = run("targets")
    assert done.code == 0
    assert "[/x] 1 0 1 [red]:smile:" in " ".join(done.out.split())
    assert "extra is broken for 'faulty': ZeroDivisionError" in " ".join(done.out.split())
