"""Marks that several files of tests share."""

import pytest


def slow(*values, **options):
    """A case that only `cargo xtask test --all` runs."""
    return pytest.param(*values, marks=pytest.mark.slow, **options)


# The kernel takes a long time to remove each classic uprobe.
both_kinds_of_uprobes = pytest.mark.parametrize(
    "flags", [pytest.param([], id="multi"), slow(["--classic-uprobes"], id="classic")]
)
