"""The pytest plug-in. Every run of pytest imports it, so the engine is imported on use."""

from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from chordal_workers.testing.bench import Bench


def pytest_configure(config: pytest.Config) -> None:
    usage = "chordal(project=PATH, capabilities=[...], files={...}, env={...})"
    config.addinivalue_line("markers", f"{usage}: what the `chordal` fixture runs")


@pytest.fixture(scope="module")
def _chordal_benches() -> Iterator[tuple[dict[str, "Bench"], ExitStack]]:
    with ExitStack() as cleanup:
        yield {}, cleanup


@pytest.fixture
def chordal(
    request: pytest.FixtureRequest,
    tmp_path_factory: pytest.TempPathFactory,
    _chordal_benches: tuple[dict[str, "Bench"], ExitStack],
) -> Iterator["Bench"]:
    """The real engine on your project, with a scripted model and a clock that can be advanced."""
    from chordal_workers.testing.bench import Bench

    marker = request.node.get_closest_marker("chordal")
    options = dict(marker.kwargs) if marker else {}
    if "project" not in options:
        options["project"] = _nearest(request.path, request.config.rootpath)
    if options["project"]:
        project = (request.path.parent / options["project"]).resolve()
        options["project"] = project / "chordal.yaml" if project.is_dir() else project
    (benches, cleanup), key = _chordal_benches, repr(sorted(options.items()))
    if key not in benches:
        bench = cleanup.enter_context(Bench(tmp_path_factory.mktemp("chordal"), **options))
        benches[key] = bench.start_as_one()
    yield benches[key]
    benches[key].reset()


def _nearest(test: Path, root: Path) -> Path | None:
    files = (folder / "chordal.yaml" for folder in test.parents if folder.is_relative_to(root))
    return next(filter(Path.exists, files), None)
