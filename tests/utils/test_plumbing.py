import errno
import os

import pytest

from vllm_mixedq.errors import MixedqError
from vllm_mixedq.utils.cache import cache_folder, json_digest, read_entry, write_entry
from vllm_mixedq.utils.formatting import cause_of, counted, format_bytes, format_table
from vllm_mixedq.utils.output import atomic_write, replacing
from vllm_mixedq.utils.progress import with_progress


def test_a_write_that_fails_leaves_the_old_file_and_nothing_else(tmp_path):
    path = tmp_path / "out"
    path.write_text("old")
    with pytest.raises(MixedqError, match="out: No space left on device"), replacing(path) as partial:
        partial.write_text("half")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    assert path.read_text() == "old" and os.listdir(tmp_path) == ["out"]


def test_two_writers_of_one_path_with_one_process_id_do_not_mix(tmp_path):
    path = tmp_path / "out"
    with atomic_write(path) as first, atomic_write(path) as second:
        first.write_text("first")
        second.write_text("second")
    assert path.read_text() == "first" and os.listdir(tmp_path) == ["out"]


def test_the_cache_root_follows_vllms(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path / "root"))
    assert cache_folder("text") == tmp_path / "root/mixedq/text"
    monkeypatch.delenv("VLLM_CACHE_ROOT")
    assert cache_folder("text") == tmp_path / "xdg/vllm/mixedq/text"


def test_an_entry_is_read_only_if_it_is_whole_and_of_this_version(tmp_path):
    path = tmp_path / "new" / "entry.json"
    assert read_entry(path, version=1) is None
    write_entry(path, {"a": [1]}, version=1)
    assert read_entry(path, version=1) == {"version": 1, "a": [1]}
    assert read_entry(path, version=2) is None
    assert read_entry(path, version=1, max_bytes=8) is None
    for damaged in (b"[1]", b"\xff{", b"[" * 100_000):
        path.write_bytes(damaged)
        assert read_entry(path, version=1) is None


def test_a_digest_ignores_the_order_of_keys():
    assert json_digest({"a": 1, "b": 2}) == json_digest({"b": 2, "a": 1}) != json_digest({"a": 2, "b": 1})
    assert json_digest({}, 20) == "44136fa355b3678a1146"


def test_sizes_counts_and_tables():
    assert [format_bytes(size) for size in (512, 1 << 20, -3 << 29)] == ["0.5 KiB", "1.0 MiB", "-1.5 GiB"]
    assert format_bytes(1 << 28, 2, unit="GiB") == "0.25 GiB"
    assert [counted(count, "layer") for count in (0, 1, 2)] == ["0 layers", "1 layer", "2 layers"]
    assert format_table([("a", "1"), ("bcd", "20")], num_right_aligned=1) == ["a     1", "bcd  20"]


def test_a_cause_is_one_printable_clause():
    failure = ValueError("\n bad \x1b value.\n  More advice.")
    assert cause_of(failure) == "bad \\x1b value"
    assert cause_of(failure, all_lines=True) == "bad \\x1b value. More advice"
    assert cause_of(OSError(errno.EACCES, "Permission denied", "/a")) == "Permission denied"
    assert cause_of(OSError("no errno")) == "no errno"
    assert cause_of(KeyError()) == "KeyError"


def test_progress_goes_to_standard_error_and_quick_work_shows_none(capsys):
    assert list(with_progress([1, 2], "Quick")) == [1, 2]
    assert list(with_progress(iter(()), "Empty", total=0, delay=0)) == []
    assert capsys.readouterr() == ("", "")
    assert list(with_progress(iter([1, 2]), "Timing", "trial", total=2, delay=0)) == [1, 2]
    out, err = capsys.readouterr()
    assert not out and "Timing" in err and "2/2" in err
