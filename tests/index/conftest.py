from contextlib import ExitStack
from secrets import token_hex

import pytest

from chordal.config.settings import Settings
from chordal.core.capability import Definition
from chordal.core.catalog import Catalog
from chordal.core.memory import RetrievalSettings
from chordal.search.capabilities import open_index
from support.stores import embedded, model_loaded_once, qdrant, store  # noqa: F401

TOOLS = {
    "read_file": "Return the text of a file.",
    "send_email": "Deliver a message to someone's inbox.",
    "getWeatherForecast": "Temperature and rain for the coming days.",
    "convert_currency": "Exchange an amount of money at today's rate.",
    "book_flight": "Reserve a seat on a plane.",
    "find_flights": "List the planes between two airports.",
    "cancel_flight": "Give up a seat on a plane.",
    "flight_status": "Whether a plane is delayed.",
    "create_ticket": "Open an issue in the tracker.",
    "zq7": "Internal.",
}


@pytest.fixture
def catalog_of():
    def build(**changes):
        """The usual tools. A change is a description, a definition's fields, or None to remove."""
        tools = {name: tool for name, tool in (TOOLS | changes).items() if tool is not None}
        fields = {n: t if isinstance(t, dict) else {"description": t} for n, t in tools.items()}
        return Catalog(repr(tools), {n: Definition(name=n, **f) for n, f in fields.items()})

    return build


@pytest.fixture
def catalog(catalog_of):
    return catalog_of()


@pytest.fixture
def start(tmp_path):
    """Opens an index as one more worker would. `store` has the settings that choose a store."""
    prefix = token_hex(4)
    with ExitStack() as opened:

        def start(vectors=None, store=None, **retrieval):
            settings = Settings(**{"home": tmp_path / "home"} | (store or {}))
            retrieval.setdefault("collection_prefix", prefix)
            index = open_index(settings, RetrievalSettings(**retrieval), vectors)
            opened.callback(index.close)
            return index

        yield start


@pytest.fixture
def index(start):
    return start()
