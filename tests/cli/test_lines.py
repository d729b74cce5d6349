import itertools

import pytest

from simplensq._cli.failures import Failure
from simplensq._cli.input import read_lines

LINES = ["café", "  padded\t", " ", "a\fb\u2028c\x85d\re", "\ufeffkept"]


@pytest.fixture(params=[1, 2, 3, 1000])
def read(request):
    """Return the numbered lines and the complaint, with the input cut into chunks of one size."""

    def read(data, encoding="utf-8", limit=100):
        size, numbered = request.param, []
        chunks = [data[start : start + size] for start in range(0, len(data), size)]
        try:
            for first, bodies in read_lines(chunks, encoding, limit):
                numbered += enumerate(bodies, first)
        except Failure as failure:
            return numbered, str(failure)
        return numbered, None

    return read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le"])
def test_how_a_file_was_saved_changes_no_line(read, encoding):
    expected = list(enumerate((line.encode() for line in LINES), 1))
    for bom, newline, ended in itertools.product(["", "\ufeff"], ["\n", "\r\n"], [0, 1]):
        text = bom + newline.join(LINES) + newline * ended
        assert read(text.encode(encoding), encoding) == (expected, None)


@pytest.mark.parametrize(
    ("data", "encoding"),
    [
        (b"a\n\nb\xe9\nc\n", "utf-8"),
        (b"\xef\xbb\xbfa\r\n\r\n\xff", "utf-8-sig"),
        (b"a\n\nb\xc3", "utf-8"),
        ("a\n\nb\udc00\n".encode("utf-16", "surrogatepass"), "utf-16"),
    ],
)
def test_reading_stops_at_an_undecodable_line(read, data, encoding):
    numbered, complaint = read(data, encoding)
    assert numbered == [(1, b"a"), (2, b"")]
    assert complaint.startswith(f"line 3 is not {encoding} text")


def test_the_limit_leaves_out_the_line_ending(read):
    numbered, complaint = read(b"1234\r\n12345\r\nx\n", limit=4)
    assert numbered == [(1, b"1234")]
    assert complaint.startswith("line 2 is over 4 bytes")


def test_an_endless_line_is_refused_without_reading_on():
    chunks = iter([b"x" * 10] * 1000)
    with pytest.raises(Failure, match=r"line 1 is over 100 bytes.*--max-size"):
        list(read_lines(chunks, "utf-8", 100))
    assert len(list(chunks)) > 980


def test_no_input_is_no_lines(read):
    assert read(b"") == read(b"\xef\xbb\xbf") == ([], None)
