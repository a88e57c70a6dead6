"""The error for an optional dependency that isn't installed."""

import pytest

from sightrank.errors import require_extra


def test_missing_extra_error_has_install_command():
    with pytest.raises(ImportError, match=r'pip install "sightrank\[server\]"'), require_extra("server"):
        import not_installed  # noqa: F401
