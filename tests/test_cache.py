from dataclasses import dataclass

import numpy as np
import pytest

from probekit.core import cache
from probekit.core.cache import Cache, cache_key, code_digest


@dataclass
class Settings:
    seed: int


def test_every_input_is_in_the_key():
    long = np.zeros(5000)
    changed = np.where(np.arange(5000) == 2500, 1.0, long)  # their reprs are equal
    values = [
        1,
        "1",
        True,
        None,
        [1],
        {"a": 1},
        {1},
        b"1",
        Settings(1),
        Settings(2),
        long,
        changed,
        long.reshape(2, -1),
    ]
    assert len({cache_key(value=value) for value in values}) == len(values)
    assert cache_key(a={"x": 1, "y": 2}, b={3, 4}) == cache_key(b={4, 3}, a={"y": 2, "x": 1})
    with pytest.raises(TypeError, match="cannot be part"):
        cache_key(value=object())


def test_edited_code_has_another_digest(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "_PACKAGE", tmp_path)
    (tmp_path / "rules").mkdir()
    digests = set()
    for source in ("limit = 1", "limit = 2"):
        (tmp_path / "rules/numbers.py").write_text(source)
        digests.add(code_digest.__wrapped__("rules"))
    assert len(digests) == 2


def test_a_file_cut_at_any_byte_keeps_its_whole_values_and_takes_more(tmp_path):
    path, keys, ends = tmp_path / "cache", [cache_key(number=number) for number in range(3)], []
    for key in keys[:2]:
        Cache(path).put(key, [key])
        ends.append(path.stat().st_size)
    whole = path.read_bytes()
    for size in range(len(whole) + 1):
        path.write_bytes(whole[:size])
        Cache(path).put(keys[2], "new")
        expected = [[key] if end <= size else None for key, end in zip(keys, ends, strict=False)]
        assert list(map(Cache(path).get, keys)) == [*expected, "new"]


def test_a_damaged_value_is_absent(tmp_path):
    path, key = tmp_path / "cache", cache_key()
    Cache(path).put(key, 1234)
    path.write_bytes(path.read_bytes()[:-1] + b"5")
    assert Cache(path).get(key) is None


def test_it_keeps_what_another_job_wrote_before_this_one_had_the_lock(tmp_path):
    path, keys = tmp_path / "cache", [cache_key(number=number) for number in range(2)]
    later = Cache(path)
    Cache(path).put(keys[0], "theirs")
    later.put(keys[1], "ours")
    assert list(map(later.get, keys)) == list(map(Cache(path).get, keys)) == ["theirs", "ours"]
