"""Text reads alike wherever the blocks of a file happen to end."""

import pytest

from gpuprobe.util.files import Content

TEXT = "plain " * 5 + "né 日本" + " plain" * 5


@pytest.mark.parametrize("size", range(4, 12))
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_any_block_size_gives_the_same_text(tmp_path, size, encoding):
    (tmp_path / "file").write_bytes(TEXT.encode(encoding))
    assert b"".join(Content(tmp_path / "file").utf8(size=size)) == TEXT.encode()


@pytest.mark.parametrize("size", range(4, 12))
def test_half_a_character_is_replaced_in_its_place(tmp_path, size):
    (tmp_path / "file").write_bytes(data := b"plain plain\xe6\x97 plain plain plain")
    found = b"".join(Content(tmp_path / "file").utf8(size=size))
    assert found == data.decode(errors="replace").encode()
