from pathlib import Path

from chordal.core import document
from chordal.core.document import dump as dump
from chordal.project import read_document


class Document:
    @staticmethod
    def read(path: Path) -> document.Document:
        return read_document(path)
