import json

import pytest

from tests.support.databases import new_db
from tests.support.wrappers import Fleet
from tests.upgrade.releases import HERE, RELEASED, ROOT, Release, Remote, install


@pytest.fixture(params=["postgresql", "sqlite"])
def db(request):
    """The databases that the released code knows."""
    return new_db(request)


@pytest.fixture(scope="session")
def old(tmp_path_factory):
    return Release("old", [install(RELEASED)], tmp_path_factory.mktemp("old"))


@pytest.fixture(scope="session")
def new(tmp_path_factory):
    return Release("new", [ROOT, ROOT / "backends"], tmp_path_factory.mktemp("new"))


@pytest.fixture
def fleet(tmp_path):
    fleet = Fleet(tmp_path)
    yield fleet
    fleet.close()


@pytest.fixture(scope="session")
def _services(tmp_path_factory):
    fleet = Fleet(tmp_path_factory.mktemp("services"))
    yield fleet, {}
    fleet.close()


@pytest.fixture
def service(_services):
    """`service.py` on a release. Imports are most of the cost, so a process serves many tests."""
    fleet, idle = _services
    used = []

    def take(release):
        used.append(idle.pop(release.name, None) or Remote(fleet, release))
        return used[-1]

    yield take
    for remote in used:
        print(f"--- {remote.label}", *fleet.lines(f"{remote.label}.log")[-60:], sep="\n")
        if remote.process.poll() is None:
            remote.reset()
            idle[remote.release.name] = remote


@pytest.fixture(params=["upgrade", "rollback"])
def both_ways(request, old, new):
    """The release that comes first, and the one that follows it."""
    return (old, new) if request.param == "upgrade" else (new, old)


@pytest.fixture(scope="session")
def surfaces(old, new):
    """What `surface.py` finds in the old release, and in the same modules of the new one."""

    def look(release, *modules):
        done = release.python(HERE / "surface.py", *modules)
        assert done.returncode == 0, done.stderr
        surface = json.loads(done.stdout)
        assert all(map(release.owns, surface["files"]))
        return surface

    released = look(old)
    return released, look(new, *released["modules"])
