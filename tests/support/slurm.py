"""A private two-node SLURM cluster on loopback."""

import contextlib
import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

from tests.support.commands import free_port, wait_until


def unavailable():
    """Why no cluster can be started here, if so."""
    if not all(map(shutil.which, ["slurmctld", "slurmd", "sbatch", "munged"])):
        return "SLURM is not installed (Debian: slurmctld slurmd slurm-client munge)"
    return None if os.geteuid() == 0 else "a private SLURM cluster needs root"


class Cluster:
    def __init__(self, environment):
        self.environment = environment

    def call(self, *command, **options):
        return subprocess.run(
            command, env=self.environment, capture_output=True, text=True, timeout=60, **options
        ).stdout.strip()

    def job(self, number):
        words = self.call("scontrol", "--oneliner", "show", "job", number).split()
        return dict(word.split("=", 1) for word in words if "=" in word)


@contextlib.contextmanager
def cluster():
    with tempfile.TemporaryDirectory(prefix="slurm") as name, contextlib.ExitStack() as stack:
        folder = Path(name)
        key, munge = folder / "munge.key", folder / "munge.socket"
        key.write_bytes(os.urandom(128))
        key.chmod(0o400)
        nodes = [
            f"NodeName=n{n} NodeHostname=localhost NodeAddr=127.0.0.1 Port={free_port()} CPUs=1"
            for n in (1, 2)
        ]
        settings = f"""
            ClusterName=test
            SlurmctldHost={socket.gethostname().partition(".")[0]}(127.0.0.1)
            SlurmctldPort={free_port()}
            SlurmUser=root
            AuthInfo=socket={munge},cred_expire=5
            StateSaveLocation={folder}/state
            SlurmctldPidFile={folder}/slurmctld.pid
            SlurmdSpoolDir={folder}/spool-%n
            SlurmdPidFile={folder}/slurmd-%n.pid
            ProctrackType=proctrack/linuxproc
            TaskPlugin=task/none
            MpiDefault=none
            MailProg=/bin/true
            SlurmdParameters=config_overrides
            SchedulerParameters=sched_interval=1,batch_sched_delay=0
            ReturnToService=2
        """
        partition = "PartitionName=all Nodes=ALL Default=YES State=UP"
        (folder / "slurm.conf").write_text("\n".join([*settings.split(), *nodes, partition]) + "\n")
        environment = os.environ | {"SLURM_CONF": str(folder / "slurm.conf")}

        def start(*command):
            daemon = subprocess.Popen(command, env=environment)
            stack.callback(daemon.wait, 30)
            stack.callback(daemon.terminate)

        files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed", "log")]
        start("munged", "--foreground", "--force", f"--socket={munge}", *files)
        wait_until(munge.exists)
        start("slurmctld", "-D")
        for node in "n1", "n2":
            start("slurmd", "-D", "-N", node)
        slurm = Cluster(environment)
        wait_until(lambda: slurm.call("sinfo", "--noheader", "--format=%D %T") == "2 idle")
        try:
            yield slurm
        finally:
            slurm.call("scancel", "--partition=all")
            wait_until(lambda: not slurm.call("squeue", "--noheader"))
