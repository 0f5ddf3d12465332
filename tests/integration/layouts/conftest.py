import layout_jobs
import pytest
import torch

from support import jobs


@pytest.fixture(scope="session")
def layouts(tmp_path_factory):
    """A folder with a run `JOB-RANKS` of each job."""
    folder = tmp_path_factory.mktemp("layouts")
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    layout_jobs.record_all(folder)
    torch.set_num_threads(threads)
    for ranks in (2, 4):
        done = jobs.run(*jobs.python(layout_jobs.__file__, folder, ranks=ranks))
        assert done.returncode == 0, done.stderr[-3000:]
    return folder
