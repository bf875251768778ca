import pytest

from stagewise.maintain.git import git
from testbed.setup import provision, trees
from testbed.setup.cache import SEALED

collect_ignore = ["test_tracks.py", "test_upstream_rules.py"] if SEALED else []


@pytest.fixture(scope="session")
def repository(tmp_path_factory):
    """VLLM's source in git, tagged `stock`."""
    folder = trees.link_tree(provision.source(), tmp_path_factory.mktemp("upstream"))
    git(folder, "init")
    # Each new link to a file changes its ctime.
    git(folder, "config", "core.trustctime", "false")
    for args in ["add --all --force", "commit -m stock", "tag stock"]:
        git(folder, *args.split())
    return folder
