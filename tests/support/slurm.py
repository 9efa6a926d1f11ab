"""A real Slurm cluster of one node, on loopback and without authentication."""

import getpass
import os
import subprocess
from contextlib import contextmanager

from ckptflow.service.servers import free_port
from tests.support.servers import process, wait_for

_SETTINGS = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={controller}
SlurmdPort={node}
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
AuthType=auth/none
CredType=cred/none
SlurmUser={user}
SlurmdUser={user}
StateSaveLocation={folder}
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0
KillWait=2
NodeName={host} NodeAddr=127.0.0.1 CPUs=4 RealMemory=16000
PartitionName=main Nodes=ALL Default=YES State=UP
PartitionName=closed Nodes=ALL State=DOWN
"""
# The daemons listen on the address of their host's name, so they get a name of their own.
_AS_LOCALHOST = ["unshare", "--uts", "sh", "-c", 'hostname localhost && exec "$@"', "sh"]


def can_run():
    return not subprocess.call([*_AS_LOCALHOST, "which", "slurmctld", "slurmd", "sbatch"])


@contextmanager
def slurm(folder):
    """Yields the environment that reaches the cluster."""
    ports = {"controller": free_port(), "node": free_port()}
    settings = _SETTINGS.format(host="localhost", user=getpass.getuser(), folder=folder, **ports)
    (folder / "slurm.conf").write_text(settings)
    environment = {"SLURM_CONF": str(folder / "slurm.conf")}

    def is_idle():
        states = subprocess.run(["sinfo", "-ho", "%t"], env=os.environ | environment, stdout=-1)
        return b"idle" in states.stdout

    with (
        process([*_AS_LOCALHOST, "slurmctld", "-D"], folder / "controller.log", **environment),
        process([*_AS_LOCALHOST, "slurmd", "-D"], folder / "node.log", **environment),
    ):
        wait_for(is_idle, 60)
        yield environment
