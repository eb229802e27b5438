import pytest

from tests.ranks import on_ranks
from tests.train.interrupted import FLAGS, exported
from tests.train.jobs import train, words_for, write_rows


@pytest.fixture(scope="session")
def unbroken(saved, tmp_path_factory):
    """A model, its data, and the export of a run on them that nothing has interrupted."""
    scratch = tmp_path_factory.mktemp("unbroken")
    source, rows = saved("mixtral", attention_dropout=0.1), write_rows(scratch / "rows")
    on_ranks(2, train, words_for(source, rows, scratch / "out", f"{FLAGS} --save_strategy no"))
    return source, rows, exported(scratch / "out")
