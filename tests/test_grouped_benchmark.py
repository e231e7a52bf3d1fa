"""The benchmark of experts runs end to end, on sizes that prove only that. No time is judged here."""

from tests.test_benchmarks import results


def test_it_needs_only_torch_and_triton(tmp_path):
    rows = results(tmp_path, "grouped_gemm.py", "--quick", "--models", "tiny", "--batches", 1, 16, bare=True)
    assert [(row["model"], row["weight"], row["tokens"]) for row in rows] == [("tiny", "fp8_block", m) for m in (1, 16)]
    assert all(row["microseconds"][row["dispatcher"]] > 0 for row in rows)
