"""The bookkeeping of `benchmarks/accuracy.py`."""

import sys

import pytest

from benchmarks.quality import rows, tables
from benchmarks.quality.steps import Step, locked, write_record


def step(folder, name, code="pass", **settings):
    program = f"import os, pathlib, time; {code}; open({name!r}, 'a').write('x')"
    return Step(folder / name, [sys.executable, "-S", "-c", program], folder, **settings)


def test_a_step_runs_once_and_a_finished_output_is_adopted_without_a_time(tmp_path):
    (tmp_path / "adopted").write_text("old")
    fresh, adopted = step(tmp_path, "fresh"), step(tmp_path, "adopted")
    for one in (fresh, fresh, adopted):
        one.finish()
    assert (fresh.output.read_text(), adopted.output.read_text()) == ("x", "old")
    assert fresh.seconds_alone() is not None and adopted.seconds_alone() is None


def test_a_failed_step_shows_its_error_and_runs_again(tmp_path):
    with pytest.raises(SystemExit, match="ZeroDivisionError"):
        step(tmp_path, "out", "open('out', 'w'); 1 / 0").finish()
    step(tmp_path, "out").finish()
    assert (tmp_path / "out").read_text() == "x"


def test_a_plan_is_charged_for_the_scores_that_it_found_in_its_cache(tmp_path):
    write = "p = pathlib.Path(os.environ['VLLM_CACHE_ROOT'], 'mixedq/scores'); p.mkdir(parents=True); (p / 'a').touch()"
    first = step(tmp_path, "first.yaml", write, cache=tmp_path / "cache")
    first.finish()
    assert first.record()["cache_seconds"] > 0
    write_record(first.beside(".step.json"), first.record() | {"cpu_seconds": 70, "cache_seconds": 60})
    later = [
        step(tmp_path, "shares.yaml", cache=tmp_path / "cache"),
        step(tmp_path, "apart.yaml", cache=tmp_path / "other"),
        step(tmp_path, "export", cache=tmp_path / "cache"),
    ]
    for one in later:
        one.finish()
    assert [one.seconds_alone() for one in (first, *later)] == [70, 60, 0, 0]


def test_a_row_is_held_by_one_process_at_a_time(tmp_path):
    with locked(tmp_path / "lock") as first, locked(tmp_path / "lock", wait=False) as second:
        assert first and not second


def result(name, kls, samples="a"):
    text = {"samples": samples, "kl_windows": kls, "kl": sum(kls) / len(kls), "kl_se": 0.1}
    facts = {"model": "m", "bits": 4.25, "cpu_seconds": {"plan": None}, "predicted_kl": 1.0}
    return {"row": name, "label": rows.ROWS[name].label, "texts": {"prose": text}, **facts}


def test_ratios_are_paired_and_need_the_same_samples():
    ours = result("moe-4.25", [0.7, 2.1])
    printed = tables.markdown([ours, result("release-moe-4.25", [1.0, 3.0])])
    assert "| moe-4.25 over release-moe-4.25: KL on prose | 0.700 ± 0.000 | 0.6 | no |" in printed
    assert "| moe-4.25: relative error of the predicted KL | -0.29 | 0.2 | no |" in printed
    with pytest.raises(SystemExit, match="different prose"):
        tables.markdown([ours, result("release-moe-4.25", [1.0, 3.0], samples="b")])


def test_rows_are_selected_in_the_order_given():
    assert [row.name for row in rows.select(["best-5.0", "moe-*", "moe-3.25"])] == ["best-5.0", "moe-4.25", "moe-3.25"]
    with pytest.raises(SystemExit, match="No row is named 'bset'"):
        rows.select(["bset"])
