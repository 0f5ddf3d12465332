import json
from pathlib import Path

import pytest

from support import jobs


@pytest.fixture(scope="session")
def results_of_case(tmp_path_factory):
    """Gives what a case returned on each rank, or with "warned" the warnings that it gave there."""
    folder = tmp_path_factory.mktemp("cases")
    done = jobs.run(*jobs.python(Path(__file__).with_name("scripts") / "run_cases.py", folder, ranks=4))
    assert done.returncode == 0, done.stderr
    ranks = [json.loads((folder / f"rank-{rank}.json").read_text()) for rank in range(4)]
    return lambda case, part="result": [results[case][part] for results in ranks]
