import os
from concurrent.futures.process import BrokenProcessPool

import pytest

from bench.workers import Worker, share_out


def test_a_worker_keeps_its_process_through_an_error_and_gets_a_new_one_after_a_crash():
    worker = Worker(environment={"FORCED": "avx2"})
    first = worker.call(os.getpid)
    with pytest.raises(RuntimeError, match="ValueError: invalid literal"):
        worker.call(int, "seven")
    assert worker.call(os.getpid) == first != os.getpid()
    with pytest.raises(BrokenProcessPool):
        worker.call(os._exit, 1)
    worker.close()
    assert worker.call(os.getenv, "FORCED") == "avx2"
    worker.close()


def test_shared_out_results_keep_their_order():
    workers = [Worker(separate=False) for _ in range(3)]
    assert share_out(workers, lambda worker, item: worker.call(abs, -item), range(20)) == list(range(20))
