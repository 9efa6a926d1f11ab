import pytest

from ckptcore.storage.paging import Paging


@pytest.mark.parametrize(
    ("cache", "disk", "least", "most"),
    [
        (4e9, 3e9, 0, 0),  # an ordinary machine
        (4e9, 0.1e9, 0, 0),
        (0.3e9, 3e9, 0.9, 1),  # dear pages
        (0.3e9, 0.4e9, 0.01, 0.02),  # but the disk is no faster, so only the trial
    ],
)
def test_pages_are_recycled_only_where_that_pays(cache, disk, least, most):
    paging, size, recycled = Paging(), 2**22, []
    for _ in range(2500):
        recycled.append(paging.recycles())
        rate = 4e9 if recycled[-1] else cache
        paging.note(recycled[-1], size, size / min(rate, disk), size / rate)
    assert least <= sum(recycled) / len(recycled) <= most
