import pytest


@pytest.mark.parametrize("command", ["demo", "targets", "emit"])
def test_each_command_has_help_and_json(coopmat, command):
    done = coopmat(command, "--help")
    assert done.code == 0
    assert "--json" in done.out


def test_other_distributions_add_commands_and_a_broken_one_stops_no_other(installed):
    run = installed(
        """
        [coopmat.commands]
        greet = extra:greet
        absent = no_such_module:main
        unreadable = extra:unreadable
        targets = extra:greet
        """,
        '''
        import coopmat as cm

        def greet(name: str) -> None:
            """Says [/bold] hello."""
            raise cm.ArgumentError(f"no [red]{name}", hint="Try another.")

        def unreadable(what: "Undefined") -> None: ...
        ''',
    )
    listed = run("--help").out
    assert "Says [/bold] hello." in listed
    assert listed.count("Broken:") == 2
    assert "List the targets" in listed
    assert run("greet", "you") == (1, "", "ArgumentError: no [red]you\nTry another.\n")
    refused = run("absent", "--device", "cpu")
    assert refused.code == 1
    assert refused.err.startswith("UnsupportedError: the command absent is broken: ModuleNotFound")
