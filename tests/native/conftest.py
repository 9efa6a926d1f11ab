import pytest

from ckptcore.native import library


@pytest.fixture(scope="module", autouse=True, params=range(len(library.runnable_builds())))
def each_build(request):
    """Runs a module's tests on every build of the core that this CPU can run."""
    builds = library.runnable_builds()[: request.param + 1]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(library, "runnable_builds", lambda: builds)
        library._function.cache_clear()
        yield
    library._function.cache_clear()
