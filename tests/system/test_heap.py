import subprocess
import sys

import pytest

# Frees 512 MiB in gaps of 1 MiB, grows by as much in a block that fits none of them, and prints
# the MiB that are then returned to the OS.
GAPS = """
import sys, time, psutil
from jgrpo.system import heap

heap._SHORTAGE = float(sys.argv[1])
heap.keep_freed_memory()
process = psutil.Process()
start = process.memory_info().rss
blocks = [b"x" * size for _ in range(512) for size in (2**20, 2**13)]
del blocks[::2]
large = b"x" * 2**29
for _ in range(20):
    time.sleep(heap._POLL)
print(1024 - (process.memory_info().rss - start) // 2**20)
"""
THREAD = """
import concurrent.futures, threading
from jgrpo.system import heap

heap.keep_freed_memory()
all_started = threading.Barrier(4)

def allocate(_):
    all_started.wait()
    return b"x" * 2**20

blocks = list(concurrent.futures.ThreadPoolExecutor(4).map(allocate, range(4)))
assert max(map(id, blocks)) < heap._glibc().sbrk(0)
"""


@pytest.mark.slow  # It needs glibc.
def test_freed_memory_is_kept_until_memory_is_short():
    def returned(shortage):
        return int(subprocess.check_output([sys.executable, "-c", GAPS, str(shortage)]))

    assert returned(shortage=0) < 50
    assert returned(shortage=1) > 400


@pytest.mark.slow
def test_other_threads_allocate_from_the_kept_heap():
    subprocess.run([sys.executable, "-c", THREAD], check=True)
