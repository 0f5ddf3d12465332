import json
from pathlib import Path

import jobs
import pytest


@pytest.fixture(scope="session")
def played(tmp_path_factory):
    """Gives what a scene returned on each rank, or with "said" the warnings that it gave there."""
    folder = tmp_path_factory.mktemp("scenes")
    done = jobs.run(*jobs.python(Path(__file__).with_name("scripts") / "scenes.py", folder, ranks=4))
    assert done.returncode == 0, done.stderr
    ranks = [json.loads((folder / f"rank-{rank}.json").read_text()) for rank in range(4)]
    return lambda scene, part="result": [results[scene][part] for results in ranks]
