import shutil

import pytest

from stagewise.maintain.git import git
from testbed.maintain.checkout import files
from testbed.setup.cache import CHECKOUT


@pytest.fixture(scope="session")
def repository(tmp_path_factory):
    """The working tree as a fresh git repository."""
    folder = tmp_path_factory.mktemp("repository")
    for path in files(CHECKOUT):
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(CHECKOUT / path, folder / path)
    for args in "init", "add .", "commit -m all":
        git(folder, *args.split())
    return folder
