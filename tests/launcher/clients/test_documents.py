"""Files as people have them, and the message that they become."""

import base64
import io

import pypdf
import pytest
from PIL import Image

from kvrelay.internal.errors import SetupError
from launcher.clients.documents import Document, read_document, read_documents
from launcher.clients.messages import user_message
from tests.support.paths import ROOT

FERRY = ROOT / "examples/documents/ferry.pdf"


@pytest.fixture
def read(tmp_path):
    def read(content, encoding=None):
        (tmp_path / "f").write_bytes(content)
        return read_document(tmp_path / "f", encoding).content

    return read


def pdf(*, text=True, blank_pages=0, password=None):
    writer = pypdf.PdfWriter(FERRY if text else None)
    for _ in range(blank_pages):
        writer.add_blank_page(100, 100)
    if password is not None:
        writer.encrypt(password, "owner", algorithm="AES-128")
    writer.write(saved := io.BytesIO())
    return saved.getvalue()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_file_is_read_as_its_editor_saved_it(read, capsys, encoding):
    assert read("BMW Café €5\r\nend".encode(encoding)) == "BMW Café €5\nend"
    assert ("--encoding" in capsys.readouterr().err) == (encoding == "cp1252")


@pytest.mark.parametrize("encoding", ["cp1251", "shift-jis", "iso-2022-jp", "utf-16-le"])
def test_an_encoding_applies_to_the_files_that_are_not_unicode(read, capsys, encoding):
    assert read("Ключ 1".encode(encoding), encoding) == "Ключ 1"
    assert read("Ключ 1".encode(), encoding) == "Ключ 1"
    assert not capsys.readouterr().err


def test_a_wrong_encoding_draws_a_warning(read, capsys):
    read("Ключ".encode("cp1251"), "utf-8")
    assert "is not utf-8. Check --encoding" in capsys.readouterr().err


def test_a_pdf_gives_its_text_and_warns_of_pages_without_any(read, capsys):
    assert "\nThe ferry to Skarn leaves at noon.\n" in read(pdf(blank_pages=2, password=""))
    assert "no text on 2 of its 3 pages" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b" \n", "empty"),
        (b"PK\3\4\0", "not text, a PDF or a picture"),
        (b"%PDF-1.7", "Cannot read the PDF"),
        (pdf(text=False, blank_pages=1), "If it is a scan"),
        (pdf(password="secret"), "needs a password"),
    ],
    ids=["empty", "zip", "cut off", "scan", "locked"],
)
def test_a_file_with_nothing_to_send_is_refused(read, content, reason):
    with pytest.raises(SetupError, match=reason):
        read(content)


@pytest.mark.parametrize("kind", ["jpeg", "png", "webp", "gif"])
def test_a_picture_is_sent_as_it_is_whatever_its_name(read, kind):
    Image.new("RGB", (4, 4)).save(saved := io.BytesIO(), kind)
    encoded = base64.b64encode(saved.getvalue()).decode()
    assert read(saved.getvalue()) == f"data:image/{kind};base64,{encoded}"


def test_a_folder_gives_what_can_be_read_and_is_not_hidden(tmp_path, capsys):
    for name in ("b.txt", "a/c.md", ".git/config", "a/.secret", "x.zip"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("\0" if name == "x.zip" else "text")
    assert [each.name for each in read_documents(str(tmp_path), None)] == ["c.md", "b.txt"]
    assert capsys.readouterr().err.count("Skipped") == 1


def test_pictures_and_then_texts_come_before_the_question():
    documents = [Document("a", "One"), Document("b", "data:,", True), Document("c", "Two")]
    assert user_message(documents, "Why?")["content"] == [
        {"type": "image_url", "image_url": {"url": "data:,"}},
        {"type": "text", "text": "The file a:\n\nOne\n\nThe file c:\n\nTwo\n\nWhy?"},
    ]
    assert user_message(documents[:1], "Why?")["content"] == "The file a:\n\nOne\n\nWhy?"
