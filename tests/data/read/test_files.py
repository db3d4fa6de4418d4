import pytest

from rayapp import UserError
from rayapp.data.read import pieces
from rayapp.data.read.files import InputFile, find_sources
from rayapp.data.read.reader import ReadOptions
from rayapp.recipe import Data


@pytest.fixture
def find(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = "b.txt a.txt odd[1].txt sub/c.py sub/__init__.py .git/x sub/__pycache__/c.pyc runs/r/summary.json"
    for name in names.split():
        (tmp_path / "d" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "d" / name).write_text("text")

    def find(path, **source):
        found = find_sources(Data(sources={"s": {"path": path, **source}}), ["s"], str(tmp_path / "d/runs"))
        return [file.name.removeprefix("d/") for file in found["s"].train]

    return find


def test_a_folder_is_searched_in_order_without_clutter_or_our_own_output(find):
    assert (
        find("d")
        == find("d/")
        == find("d/**")
        == ["a.txt", "b.txt", "odd[1].txt", "sub/__init__.py", "sub/c.py"]
    )


def test_globs_lists_and_literal_brackets(find):
    assert find("d/**/*.py") == ["sub/__init__.py", "sub/c.py"]
    assert find(["d/b.txt", "d/?.txt"]) == ["b.txt", "a.txt"]
    assert find("d/odd[1].txt") == ["odd[1].txt"]


def test_excluded_and_validation_files_are_not_trained_on(find):
    assert find("d", exclude=["sub", "odd*"], validation="d/b.txt") == ["a.txt"]


def test_links_are_followed_and_loops_are_not(find, tmp_path):
    (tmp_path / "links").mkdir()
    for name, target in {"file.txt": "../d/a.txt", "folder": "../d/sub", "loop": "."}.items():
        (tmp_path / "links" / name).symlink_to(target)
    assert find("links") == ["links/file.txt", "links/folder/__init__.py", "links/folder/c.py"]


def test_a_path_that_matches_nothing(find):
    with pytest.raises(UserError, match=r"data\.sources\.s\.path: d/\*\.csv matches no file"):
        find("d/*.csv")


def test_an_unknown_protocol(find):
    with pytest.raises(UserError, match="Cannot open nonsense://a/b"):
        find("nonsense://a/b")


def test_small_files_are_grouped_and_a_new_one_disturbs_only_its_group():
    def groups(names):
        files = [InputFile(name, name, name, 2000, "text", None, None, None) for name in sorted(names)]
        return {piece.fingerprint for piece in pieces.cut_into_pieces(files, sorted(names), ReadOptions())}

    names = [f"{number}.txt" for number in range(20_000)]
    before, after = groups(names), groups([*names, "1234-new.txt"])
    assert 4 <= len(before) <= 30
    assert len(before - after) == 1


def test_a_validation_file_is_recognised_through_a_link(find, tmp_path):
    (tmp_path / "link").symlink_to("d")
    assert find("d/?.txt", validation="link/b.txt") == ["a.txt"]


def test_a_dangling_link_is_an_error_unless_it_is_excluded(find, tmp_path):
    (tmp_path / "d/sub/gone").symlink_to("nowhere")
    with pytest.raises(UserError, match="gone"):
        find("d/sub")
    assert find("d/sub", exclude="gone") == ["sub/__init__.py", "sub/c.py"]


def test_input_may_lie_in_the_storage(find, tmp_path):
    for name in ("tokens/a.shard", "r/run.json", "mine/text.txt"):
        (tmp_path / "d/runs" / name).parent.mkdir(exist_ok=True)
        (tmp_path / "d/runs" / name).write_text("text")
    assert find("d/runs") == find("d/runs/mine") == ["runs/mine/text.txt"]
