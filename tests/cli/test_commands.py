import json
import os
import subprocess
from pathlib import Path

import pytest
import tomli

import gpurun
from gpurun.cli import COMMANDS
from support import PROGRAM, cli, cli_json, experiment, posix_only, run, runs_dir, write


@pytest.mark.parametrize("name", COMMANDS)
def test_every_listed_command_has_help(name):
    assert name in cli("--help").stdout
    assert cli(name, "--help").stdout.startswith("Usage:")


def test_version_and_a_misspelt_command():
    assert cli("--version").stdout == f"gpurun {gpurun.__version__}\n"
    assert "Did you mean 'resume'" in cli("resum", status=2).stderr
    assert "gpurun exp FILE" in cli("xor.toml", status=2).stderr


def test_the_result_is_run_json_and_the_folder_can_run_again(here):
    result = cli_json("exp", write(here, experiment()), "--seed", 3, "--set", "train.epochs=1")
    folder = Path(result["path"])
    assert result == json.loads((folder / "run.json").read_text()) == cli_json("show", "last")
    assert (result["format"], result["epochs"], result["steps"]) == (1, 1, 4)
    assert result["experiment"]["train"]["loss"]["name"] == "cross-entropy"
    assert tomli.loads((folder / "experiment.toml").read_text()) == result["experiment"]
    assert run(folder / "experiment.toml").weights_sha256 == result["weights_sha256"]


def test_progress_goes_to_standard_error_as_plain_lines(here):
    path = write(here, experiment(train={"log_every_steps": 3}))
    result = cli("exp", path)
    assert all(words in result.stderr for words in ("on cpu (", "steps/s", " left", "epoch 2/2"))
    assert all(words in result.stdout for words in ("test_accuracy", "allocated", "at peak"))
    assert not set(result.output) & {"\x1b", "\r"}
    assert cli("exp", path, "--quiet").stderr == ""


@pytest.mark.slow
@posix_only
def test_a_terminal_gets_a_bar_and_its_cursor_back(here):
    import pty

    screen, terminal = pty.openpty()
    arguments = [*PROGRAM, "exp", write(here, experiment(name="[bold]x"))]
    environment = os.environ | {"TERM": "xterm", "NO_COLOR": "1"}
    subprocess.run(
        arguments, stderr=terminal, stdout=subprocess.DEVNULL, env=environment, check=True
    )
    shown = os.read(screen, 65536).decode()
    assert "steps/s" in shown
    assert "%" in shown
    assert shown.rindex("\x1b[?25h") > shown.rindex("\x1b[?25l")


def test_a_dry_run_prints_the_resolved_file_and_writes_nothing(here):
    result = cli("exp", write(here, experiment()), "--dry-run")
    assert tomli.loads(result.stdout)["optimizer"]["betas"] == [0.9, 0.999]
    assert "8 steps" in result.stderr
    assert not runs_dir().exists()


def test_one_run_says_that_it_leaves_the_sweep_table_unused(here):
    path = write(here, experiment(sweep={"optimizer.lr": [0.1, 0.01]}))
    notes = run(path).record["notes"]
    for said, sweep in (
        (cli("exp", path).stderr, "`gpurun sweep`"),
        (cli("exp", path, "--dry-run").stderr, "`gpurun sweep`"),
        (" ".join(notes), "gpurun.sweep"),
    ):
        assert said.count("[sweep] is not used") == 1
        assert sweep in said
    assert "[sweep]" not in cli("exp", write(here, experiment())).output


def test_profile_splits_the_time_and_writes_a_trace(here):
    result = cli_json("exp", write(here, experiment()), "--profile")
    assert list(result["profile"]) == ["data", "forward", "backward", "update"]
    events = json.loads(Path(result["path"], "trace.json").read_text())["traceEvents"]
    assert {*result["profile"], "aten::addmm"} <= {event.get("name") for event in events}
    assert result["weights_sha256"] == run(experiment(train={"engine": "eager"})).weights_sha256


def test_runs_dir_goes_before_or_after_the_command(here):
    cli("--runs-dir", "elsewhere", "exp", write(here, experiment()))
    assert (len(cli_json("runs", "--runs-dir", "elsewhere")), cli_json("runs")) == (1, [])


def test_plugins_describes_options_of_plugins_and_of_the_core():
    (described,) = cli_json("plugins", "mnist-mlp")
    hidden = described["options"][0]
    assert (hidden["name"], hidden["type"], hidden["default"]) == ("hidden", "integer", 500)
    assert "warmup_fraction" in cli("plugins", "one-cycle").stdout


def test_the_shell_completes_commands_and_runs():
    from click.shell_completion import ShellComplete

    from gpurun.cli import cli as root

    def offered(words, start):
        completer = ShellComplete(root, {}, "gpurun", "_GPURUN_COMPLETE")
        return [item.value for item in completer.get_completions(words, start)]

    result = run(experiment())
    assert offered([], "re") == ["resume", "report"]
    assert offered(["show"], result.id[:2]) == [result.id]
