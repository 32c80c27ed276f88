"""`compare --code`, checked by the real `patch`."""

import shutil
import subprocess

import pytest

import gpurun
from support import TESTS, cli, cli_json, experiment, posix_only, run, runs_dir

NET = "import torch\n\ndef net():\n    return torch.nn.Linear(4, 3)\n"


def stored(name, code):
    folder = shutil.copytree(TESTS / "fixtures" / "format-1" / "finished", runs_dir() / name)
    for path, content in code.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_bytes(content)
    return folder


def patch(diff, *flags, cwd):
    subprocess.run(["patch", "--batch", "--binary", *flags], input=diff, cwd=cwd, check=True)


def python_files(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*.py")}


@posix_only
def test_the_diff_takes_a_project_back_to_an_earlier_runs_code(here):
    (here / "net.py").write_text(NET)
    first = run(experiment(model="net.py:net"))
    (here / "net.py").write_text(NET.replace("3)", "3, bias=False)"))
    second = run(experiment(model="net.py:net"))
    diff = cli("compare", second.id, first.id, "--code").stdout
    assert f"--- {second.id}/code/net.py\n+++ {first.id}/code/net.py\n" in diff
    assert gpurun.compare(second, first, code=True) == diff
    assert cli_json("compare", second.id, first.id, "--code")["diff"] == diff
    patch(diff.encode(), "-p2", cwd=here)
    assert (here / "net.py").read_text() == NET
    same = cli("compare", first.id, first.id, "--code")
    assert (same.stdout, same.stderr) == ("", "These runs have the same code.\n")


@posix_only
def test_patch_makes_one_runs_code_of_the_others_whatever_the_files():
    old = {
        "code/gone.py": b"a = 1\n",
        "code/empty/__init__.py": b"",
        "code/emptied.py": b"a = 1\n",
        "code/windows.py": b"a = 1\r\nb = 2\r\n",
        "code/unended.py": b"a = 1\nb = 2",
        "code/latin.py": b"# caf\xe9\x0c\r.\n\ta = 1\n",
        'code/my "nét".py': b"token=args.access_token\n",
    }
    new = {
        "code/pkg/__init__.py": b"",
        "code/emptied.py": b"",
        "code/windows.py": b"a = 1\r\nb = 3\r\n",
        "code/unended.py": b"a = 1\nb = 2\n",
        "code/latin.py": b"# caf\xe9\x0c\r.\n\ta = 2",
        'code/my "nét".py': b"token=args.access_token\nf(password=password)\n",
        "live/definitions.py": b"-- a\n++ b\n",
    }
    first = stored("run one", old)
    second = stored("two", new)
    patch(cli("compare", first, second, "--code").stdout_bytes, "-p1", cwd=first)
    assert python_files(first) == python_files(second)


@pytest.mark.parametrize("line", ["password: str = '{}'", "# login(hf_{})", "f(api_key='{}')"])
def test_a_secret_in_the_code_is_masked(line):
    secret = "a1B2" * 8
    stored("a", {})
    stored("b", {"code/net.py": line.format(secret).encode()})
    shown = cli("compare", "a", "b", "--code")
    assert secret not in shown.stdout
    assert "${secret:" in shown.stdout
    assert "is masked" in shown.stderr


@posix_only
def test_a_link_in_a_strangers_run_shows_no_file_of_yours(here):
    (here / "diary").write_text("dear diary")
    stored("a", {})
    (stored("b", {"code/net.py": b""}) / "code" / "more.py").symlink_to(here / "diary")
    assert "leads out of the run" in cli("compare", "a", "b", "--code", status=2).stderr
