"""The script that checks and times a GPU, at toy size on the CPU."""

from tests.helpers import ROOT, python


def test_it_checks_and_races():
    done = python("-m", "benchmarks.gpu", "--toy", "--repeats=1", "--steps=4", cwd=ROOT)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("largest gap") == 7
    assert "toy: Trainer, tokens/s" in done.stdout
