import pytest

from unistream_jax.resume import Journal, ResultFiles


@pytest.mark.parametrize("open_store", [ResultFiles, lambda folder: Journal(folder, "job")])
def test_a_piece_is_finished_while_its_result_is_whole_and_valid(tmp_path, open_store):
    assert not open_store(tmp_path).is_finished("a")
    open_store(tmp_path)["a"] = {"files": [1]}
    assert open_store(tmp_path)["a"] == {"files": [1]}
    assert open_store(tmp_path).is_finished("a", lambda result: result["files"] == [1])
    assert not open_store(tmp_path).is_finished("a", lambda result: False)
    (file,) = filter(lambda path: path.is_file(), tmp_path.rglob("*"))
    file.write_bytes(file.read_bytes()[:-3])
    assert not open_store(tmp_path).is_finished("a")
    open_store(tmp_path)["a"] = None
    assert open_store(tmp_path).is_finished("a")


def test_a_journal_of_the_first_release_is_read(tmp_path):
    (tmp_path / "journal").mkdir()
    (tmp_path / "journal/listen-74234e98afe7-abc.jsonl").write_text('["a", 1]\n\n["b", 2]\n["c"')
    journal = Journal(tmp_path, "listen", None, "abc")
    assert journal.complete("abc", lambda todo: [10 * n for n in todo]) == [1, 2, 20]
    assert Journal(tmp_path, "listen", None, "abc")["c"] == 20
    assert not Journal(tmp_path, "listen", None, "other").is_finished("a")
