from functools import cache

import pytest

from cfpp.compiling import libraries, toolchain


@cache
def bundled():
    return libraries.Libraries(toolchain.bundled_command())


@pytest.fixture(params=["the default compiler", "the bundled clang"])
def each_compiler(request, monkeypatch):
    if request.param == "the bundled clang":
        monkeypatch.setattr(libraries, "_first_that_works", bundled)
