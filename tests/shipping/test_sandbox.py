import os

import pytest

from offerd.errors import Invalid
from offerd_agent.shipping import sandbox
from offerd_agent.shipping.sandbox import list_files, read_piece
from tests.live import missing
from tests.shipping.support import make_tree


@pytest.fixture
def root(tmp_path):
    make_tree(tmp_path, {"private/secret": "hidden"})
    root = make_tree(
        tmp_path / "s", dict.fromkeys(["a.csv", "b[1]", "d/c.csv", "d/e/secret"], "ok")
    )
    (root / "link.csv").symlink_to(tmp_path / "private" / "secret")
    (root / "door").symlink_to(tmp_path / "private")
    os.mkfifo(root / "pipe.csv")
    return root


@pytest.mark.parametrize(
    ("patterns", "paths", "error"),
    [
        (["*.csv"], ["a.csv"], ""),
        (["**/*.csv", "a.*"], ["a.csv", "d/c.csv"], ""),
        (["./d/"], ["d/c.csv", "d/e/secret"], ""),
        (["."], ["a.csv", "b[1]", "d/c.csv", "d/e/secret"], ""),
        (["b[1]", "door/*"], ["b[1]"], ""),
        (["a.csv", "gone"], ["a.csv"], "nothing matches gone"),
        (["link.csv"], [], "nothing matches link.csv"),
        (["../private/secret"], [], "nothing matches ../private/secret"),
    ],
)
def test_listing(root, patterns, paths, error):
    listing = list_files(str(root), patterns)
    assert ([each.path for each in listing.files], listing.error) == (paths, error)


def test_odd_name_and_long_listing_are_reported(root, monkeypatch):
    (root / os.fsdecode(b"\xff.csv")).touch()
    listing = list_files(str(root), ["*.csv"])
    assert (len(listing.files), listing.error) == (1, r"\xff.csv: its name is not UTF-8")
    monkeypatch.setattr(sandbox, "MAX_LISTED", 2)
    with pytest.raises(Invalid, match="more than 2 files"):
        list_files(str(root), ["."])


@pytest.mark.parametrize(
    "path", ["link.csv", "door/secret", "pipe.csv", "d", "../private/secret", ""]
)
def test_only_regular_files_within_are_read(root, path):
    with pytest.raises((Invalid, OSError), match=r"not a regular file|within the sandbox"):
        read_piece(str(root), path, 0)


@pytest.mark.parametrize(
    ("name", "swapped_in"), [("e", "door"), ("secret", "link.csv"), ("secret", "pipe.csv")]
)
def test_swap_between_look_and_open(root, monkeypatch, name, swapped_in):
    assert read_piece(str(root), "d/e/secret", 1).data == b"k"
    lstat, swaps = os.lstat, []

    def look_then_swap(path, dir_fd=None):
        found = lstat(path, dir_fd=dir_fd)
        if path == name:
            os.rename(name, root / "aside", src_dir_fd=dir_fd)
            os.rename(root / swapped_in, name, dst_dir_fd=dir_fd)
            swaps.append(name)
        return found

    monkeypatch.setattr(os, "lstat", look_then_swap)
    with pytest.raises(OSError, match=r"symbolic links|not a regular file"):
        read_piece(str(root), "d/e/secret", 0)
    assert swaps


def test_hard_link_to_anothers_file(root):
    if os.geteuid() != 0:
        missing("root")
    for path in (root, root / "a.csv"):
        os.chown(path, 4321, 4321)
    (root / "taken").hardlink_to(root.parent / "private" / "secret")
    assert read_piece(str(root), "a.csv", 0).data == b"ok"
    with pytest.raises(PermissionError, match="does not belong"):
        read_piece(str(root), "taken", 0)
