"""Any exception that is not ours fails these tests."""

import random

import pytest

from tests.fuzz.run import NAMES
from tests.fuzz.targets import FINDINGS, Targets


@pytest.fixture(scope="module")
def targets(tmp_path_factory):
    return Targets(tmp_path_factory.mktemp("fuzz"))


def mutated(data, chance):
    data = bytearray(data)
    for _ in range(chance.randint(1, 3)):
        at, other = chance.randrange(len(data)), chance.randrange(len(data))
        options = [
            bytes([chance.randrange(256)]),
            b"\xff",
            b"\0",
            data[other : other + chance.randint(1, 8)],
        ]
        new = chance.choice(options)
        data[at : at + chance.choice([len(new), len(new), 0, 1])] = new
    return bytes(data)


@pytest.mark.parametrize("name", NAMES)
def test_the_seeds_read(targets, name):
    """Else a reader that refused everything would pass."""
    assert getattr(targets, name)(targets.seeds[name]) > 0


@pytest.mark.parametrize("name", NAMES)
def test_only_our_own_errors_come_out(targets, name):
    chance = random.Random(name)
    for _ in range(400):
        targets.fuzz(name, mutated(targets.seeds[name], chance))
    for finding in FINDINGS.glob(f"{name}-*"):
        targets.fuzz(name, finding.read_bytes())
