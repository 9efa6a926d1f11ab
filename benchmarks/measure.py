"""Times whole processes, alternating between them."""

import os
import re
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path


def cool(folder):
    """Drop a folder's files from the page cache."""
    for path in filter(os.path.isfile, folder.rglob("*")):
        with open(path) as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def warm(folder):
    buffer = bytearray(2**22)
    for path in filter(os.path.isfile, folder.rglob("*")):
        with open(path, "rb", buffering=0) as file:
            while file.readinto(buffer):
                pass


def peak_of_family(pid):
    """The highest sum of resident bytes that a process and its children have, until it ends."""
    import psutil

    parent, peak = psutil.Process(pid), 0
    while parent.status() != psutil.STATUS_ZOMBIE:
        with suppress(psutil.NoSuchProcess):
            family = (parent, *parent.children(recursive=True))
            peak = max(peak, sum(process.memory_info().rss for process in family))
        time.sleep(0.02)
    return peak


def once(command, environment, with_children=False):
    """Seconds, peak resident MB and CPU seconds. A command may print its own seconds."""

    def limit():
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))

    with tempfile.TemporaryFile("w+") as log:
        started = time.perf_counter()
        words, variables = list(map(str, command)), os.environ | environment
        child = subprocess.Popen(words, stdout=log, stderr=log, env=variables, preexec_fn=limit)
        family = peak_of_family(child.pid) if with_children else 0
        _, status, usage = os.wait4(child.pid, 0)
        seconds = time.perf_counter() - started
        log.seek(0)
        text = log.read()
    if status:
        sys.exit(f"{words} failed:\n{text[-2000:]}")
    own = re.search(r"^seconds=(.*)$", text, re.MULTILINE)
    peak = max(family, usage.ru_maxrss * 1024) / 1e6
    return float(own[1]) if own else seconds, peak, usage.ru_utime + usage.ru_stime


def touch_memory():
    """Free some pages just before a command starts, when no return of pages to a host is due.

    A VM may return pages two seconds after they are freed, and using them again is slow.
    """
    started = time.monotonic()
    with tempfile.TemporaryFile(dir="/dev/shm", buffering=0) as file:
        file.writelines([bytes(2**20)] * 3200)
        time.sleep(max(0, started + 2.3 - time.monotonic()))


def seconds_under_gil(command, out):
    """The time for which py-spy, which does not pause the command, sees a thread hold the GIL."""
    rate = 200
    spy = [Path(sys.executable).with_name("py-spy"), "record", "--gil", "--nonblocking"]
    with tempfile.NamedTemporaryFile("r") as stacks:
        words = [*spy, "-f", "raw", "-r", rate, "-o", stacks.name, "--", *command]
        said = subprocess.run(list(map(str, words)), capture_output=True, text=True).stdout
    shutil.rmtree(out, ignore_errors=True)  # a dry run has written nothing
    # A sample fails if the stack changes while it is read, which it does only under the GIL.
    samples, errors = map(int, re.search(r"Samples: (\d+) Errors: (\d+)", said).groups())
    return round((samples + errors) / rate, 2)


def stopped(command, out, number):
    """Seconds from a signal in the middle of the writing until the unfinished file is gone."""
    shutil.rmtree(staging := out.with_name(f".{out.name}.ckptflow"), ignore_errors=True)
    os.sync()
    child = subprocess.Popen(list(map(str, command)), stderr=subprocess.DEVNULL)
    while not any(staging.glob("*/drafts/*")):
        if child.poll() is not None:
            sys.exit(f"{command} ended before it wrote")
        time.sleep(0.05)
    time.sleep(3)  # for the disk to fall behind
    started = time.perf_counter()
    child.send_signal(number)
    while any(staging.glob("*/drafts/*")):
        time.sleep(0.005)
    seconds = time.perf_counter() - started
    _, status, usage = os.wait4(child.pid, 0)
    if os.waitstatus_to_exitcode(status) != 128 + number:
        sys.exit(f"{command} was not stopped")
    return round(seconds, 2), round(usage.ru_maxrss * 1024 / 1e6)


def race(
    commands, out, rounds, before=lambda: None, environment=None, just_once=(), with_children=False
):
    """Each command once per round. Its predecessor's output is removed just before it starts.

    Whoever follows a command that has freed much memory gains from it, so the last two take turns.
    """
    rows = {name: {"seconds": [], "cpu": [], "mb": 0} for name in commands}
    names = list(commands)
    for _ in range(rounds):
        names[-2:] = reversed(names[-2:])
        for name in (n for n in names if not (n in just_once and rows[n]["seconds"])):
            before()
            shutil.rmtree(out, ignore_errors=True)
            os.sync()
            if out.is_relative_to("/dev/shm"):
                touch_memory()
            seconds, megabytes, cpu = once(commands[name], environment or {}, with_children)
            rows[name]["seconds"].append(round(seconds, 2))
            rows[name]["cpu"].append(round(cpu, 2))
            rows[name]["mb"] = max(rows[name]["mb"], round(megabytes))
    shutil.rmtree(out, ignore_errors=True)
    return rows
