import shutil

import pytest

from stagewise.series.git import git
from testbed.cache import CHECKOUT


@pytest.fixture(scope="session")
def repository(tmp_path_factory):
    """The working tree as a fresh git repository."""
    folder = tmp_path_factory.mktemp("repository")
    listed = git(CHECKOUT, "ls-files", "-zco", "--exclude-standard").decode()
    for path in listed.split("\0"):
        if (CHECKOUT / path).is_file():
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(CHECKOUT / path, folder / path)
    for args in "init", "add .", "commit -m all":
        git(folder, *args.split())
    return folder
