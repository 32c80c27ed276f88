"""A real Slurm cluster of one node, on loopback and free ports. It has no accounting."""

import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

import real_data
from support import wait_until

_PROGRAMS = ("munged", "slurmctld", "slurmd", "sbatch", "setpriv")
_CONFIGURATION = """\
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
# A requeued job waits as long as a credential lasts.
AuthInfo=socket={home}/socket,cred_expire=5
StateSaveLocation={home}/state
SlurmdSpoolDir={home}/spool
SlurmctldPidFile={home}/slurmctld.pid
SlurmdPidFile={home}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
MpiDefault=none
ReturnToService=2
MailProg=/bin/true
GresTypes=card
NodeName=n1 NodeHostname={host} NodeAddr=127.0.0.1 CPUs=2 RealMemory=4000 Gres=card:2
PartitionName=main Nodes=n1 Default=YES
PartitionName=other Nodes=n1
PartitionName=urgent Nodes=n1 PriorityTier=2
"""


def slurm(*command):
    """Runs one of Slurm's commands on the test's cluster, and returns what it prints."""
    # Without the variable, it would look for a cluster elsewhere.
    assert os.environ["SLURM_CONF"]
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def queued(fields="%i", states="pending,running,completing"):
    """A line for each job, oldest first."""
    options = ("--noheader", "--sort=i", f"--states={states}", f"--format={fields}")
    return slurm("squeue", *options).splitlines()


def cancel_all():
    slurm("scancel", "--user=root")
    wait_until(lambda: not queued())


def _free_ports():
    with (
        socket.create_server(("127.0.0.1", 0)) as one,
        socket.create_server(("127.0.0.1", 0)) as two,
    ):
        return one.getsockname()[1], two.getsockname()[1]


def _start(stack, home, *command):
    """Starts a daemon that ends with the block, or with this process if that is killed."""
    log = stack.enter_context((home / f"{command[0]}.log").open("w"))
    daemon = subprocess.Popen(["setpriv", "--pdeathsig=TERM", *command], stdout=log, stderr=log)
    stack.callback(daemon.wait)
    stack.callback(daemon.terminate)
    return daemon


@contextmanager
def running():
    """Starts the cluster, and points Slurm's commands at it."""
    if not all(map(shutil.which, _PROGRAMS)) or os.getuid():
        real_data.skip_or_fail("needs root, and Debian's slurmctld, slurmd, slurm-client and munge")
    with ExitStack() as stack:
        # Not tmp_path, which is too long for the sockets.
        home = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp")))
        home.chmod(0o755)
        for name in ("state", "spool"):
            (home / name).mkdir()
        (home / "key").touch(0o600)
        (home / "key").write_bytes(os.urandom(128))
        host = socket.gethostname().partition(".")[0]
        configuration = _CONFIGURATION.format(home=home, host=host, ports=_free_ports())
        (home / "slurm.conf").write_text(configuration)
        (home / "gres.conf").write_text("Name=card Count=2 Flags=CountOnly\n")
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        patch.setenv("SLURM_CONF", str(home / "slurm.conf"))

        files = {"key-file": "key", "socket": "socket", "pid-file": "pid", "seed-file": "seed"}
        options = [f"--{option}={home / name}" for option, name in files.items()]
        munged = _start(stack, home, "munged", "--foreground", "--force", *options)
        wait_until((home / "socket").exists, munged)
        controller = _start(stack, home, "slurmctld", "-D")
        _start(stack, home, "slurmd", "-D", "-N", "n1")
        wait_until(lambda: slurm("sinfo", "--noheader", "--format=%t") == "idle", controller)
        stack.callback(cancel_all)
        yield
