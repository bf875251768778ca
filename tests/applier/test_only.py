"""`--only` applies some patches, with what they require."""

import pytest

from tests.applier import samples
from tests.applier.samples import CORE_1, PATCHED, read, snapshot


@pytest.fixture
def release(make_release):
    """The second patch requires the first."""
    second = "patches/0.35.0/second.patch"
    text = samples.SERIES[second].replace("Requires: none", "Requires: first")
    return make_release("stagewise", samples.SERIES | {second: text})


def test_one_patch_and_its_revert(release, site):
    before = snapshot(site)
    applied = release.succeed(site, "--only", "first")
    assert [patch["name"] for patch in applied["patches"]] == ["first"]
    assert (site / "vllm/core.py").read_text() == CORE_1
    assert (
        release.succeed(site, "--status", "--only", "first")["digest"]
        == applied["digest"]
    )

    whole = release.json(site, "--status")
    assert not whole["ok"] and whole["digest"] != whole["series_digest"]
    assert "holds only 1 of these 2 patches" in whole["notes"][0]
    release.succeed(site, "--revert")
    assert snapshot(site) == before


def test_what_a_patch_requires_comes_with_it(release, site):
    release.succeed(site, "--only", "second.patch")
    assert read(site, PATCHED) == PATCHED


def test_from_all_to_some_and_back(release, site):
    digest = release.succeed(site)["digest"]
    assert (
        "other patches too"
        in release.json(site, "--status", "--only=first")["notes"][0]
    )
    assert release.succeed(site, "--only=first")["digest"] != digest
    assert (site / "vllm/core.py").read_text() == CORE_1
    assert release.succeed(site)["digest"] == digest


def test_an_unknown_name(release, site):
    release.refuse(site, "--only", "secnod", code="unknown-patch", says="has no secnod")


def test_revert_takes_no_names(release, site):
    result = release.run(site, "--revert", "--only", "first")
    assert result.returncode == 2 and "apply with --only" in result.stderr
