"""Marks for one case among a test's parameters."""

import functools

import pytest

slow = functools.partial(pytest.param, marks=pytest.mark.slow)
