"""A job exits with 0 only if its output has every request's record, and not only errors."""

import itertools
import os

import pytest

from serve.batch import output_file
from tests.support.batch_jobs import job_seed, mixed_lines, read_records, results

BAD = {"prompt": "x", "top_p": 2}


def test_a_job_in_which_every_request_failed_fails_on_every_run(batch, files):
    first = batch(lines=[BAD] * 3)
    data = files.output.read_bytes()
    again = batch()
    assert again.runner is None and files.output.read_bytes() == data
    files.output.write_bytes(data.splitlines(True)[0])
    resumed = batch()
    for run in (first, again, resumed):
        assert run.status == 1 and "every request failed (3 of 3)" in run.err
    assert len(read_records(files.output)) == 3


def test_one_answer_from_any_run_is_enough(batch, files):
    assert batch("--max-tokens=1", lines=[BAD, "good", BAD]).status == 0
    answers = [line for line in files.output.read_bytes().splitlines(True) if b'"choices"' in line]
    files.output.write_bytes(b"".join(answers))
    for run in (batch("--max-tokens=1"), batch("--max-tokens=1")):
        assert run.status == 0 and "3 of 3 done (2 with errors)" in run.err


def replace_with_a_copy(path):
    (copy := path.with_name("copy")).write_bytes(path.read_bytes())
    copy.replace(path)


def blank_the_first_line(path):
    """Leaves the file's size as it is."""
    with path.open("r+b") as file:
        length = len(file.readline())
        file.seek(0)
        file.write(b" " * (length - 1))


CHANGES = {
    "emptied": lambda path: os.truncate(path, 0),
    "truncated": lambda path: os.truncate(path, path.stat().st_size - 9),
    "deleted": os.unlink,
    "moved": lambda path: path.rename(path.with_name("moved")),
    "replaced": replace_with_a_copy,
    "overwritten": blank_the_first_line,
}


@pytest.fixture
def disturbed(batch, files, monkeypatch):
    """Runs a job of six requests, and changes its output after `count` records."""

    def run(change, count):
        add, written = output_file.Writer.add, itertools.count(1)

        def add_and_change(writer, record):
            add(writer, record)
            if next(written) == count:
                change(files.output)

        with monkeypatch.context() as patch:
            patch.setattr(output_file.Writer, "add", add_and_change)
            return batch(lines=mixed_lines(6, max_tokens=4))

    return run


@pytest.mark.parametrize("count", [3, 6], ids=["midway", "after the last record"])
@pytest.mark.parametrize("change", CHANGES)
def test_a_job_whose_output_is_changed_fails_and_a_rerun_completes_it(
    batch, files, tmp_path, disturbed, change, count
):
    run = disturbed(CHANGES[change], count)
    assert run.status == 1 and "while the job was writing it" in run.err
    seed = job_seed(files.output)
    assert batch().status == batch("--job-seed", seed, output=tmp_path / "calm").status == 0
    files.output.write_bytes(files.output.read_bytes().lstrip())
    assert results(files.output) == results(tmp_path / "calm")


def test_what_another_program_writes_to_the_output_is_left_alone(batch, files, disturbed):
    assert disturbed(lambda path: path.write_text("notes\n"), 3).status == 1
    assert "no record of this job" in batch().err
    assert files.output.read_text() == "notes\n"
