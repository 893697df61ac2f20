"""A ledger on a disk, under real processes. tests/s3 has the same race in a bucket."""

import pytest

from tests.sharing.race import assert_one_send_each


@pytest.mark.slow
def test_eight_processes_send_each_of_1000_keys_once(tmp_path):
    assert_one_send_each((tmp_path / "refunds").as_uri(), 1000, tmp_path)
    assert len(list((tmp_path / "refunds" / "keys").glob("*/*"))) == 2000
