import inspect
import sys
from itertools import count
from unittest import mock

import pytest
from hypothesis import given, strategies

from fuseline.frontends.pytorch import tensors
from fuseline.ir.terms import Value
from fuseline.runtime import arrays
from fuseline.runtime.pool import PAGE_BYTES, Pool

pytestmark = pytest.mark.without_kernels
MEGABYTE = 1 << 20


@pytest.fixture(autouse=True, scope="module", params=[1 << 30, 0], ids=["shared regions", "a region for each"])
def _regions(request):
    with mock.patch("fuseline.runtime.pool.REGION_BYTES", request.param):
        yield


def take(pool, megabytes):
    return empty(pool, (megabytes * MEGABYTE // 4,), (1,))


def empty(pool, shape, strides):
    with mock.patch.object(tensors, "pool", pool):
        return tensors.empty(Value(0, shape, strides=strides))


def test_an_array_and_its_views_hold_their_block(monkeypatch):
    monkeypatch.setattr(arrays, "pool", pool := Pool())
    view = arrays.empty(Value(0, (512, 512), strides=(1, 512)))[3:].T
    assert pool.lent_bytes == MEGABYTE and view.flags.writeable
    del view
    assert pool.lent_bytes == 0


def test_a_block_is_lent_again_only_when_nothing_holds_its_memory():
    pool = Pool()
    tensor = take(pool, 1)
    address, view = tensor.data_ptr(), tensor[5:].numpy()
    del tensor
    other = take(pool, 1)
    assert other.data_ptr() != address
    del view
    assert take(pool, 1).data_ptr() == address


def test_tensors_are_aligned_and_own_exactly_their_bytes():
    pool = Pool()
    take(pool, 3)
    tensor = empty(pool, (1000, 512), (1, 1000))
    assert tensor.data_ptr() % 64 == 0
    assert tensor.stride() == (1, 1000)
    assert tensor.untyped_storage().nbytes() == tensor.nbytes
    assert tensor._base is None


def test_ever_larger_requests_do_not_pile_up():
    pool = Pool()
    for megabytes in range(1, 41):
        take(pool, megabytes)
    assert pool.held_bytes <= 60 * MEGABYTE


def test_the_memory_of_small_buffers_serves_a_large_one_and_back(monkeypatch):
    monkeypatch.setattr("fuseline.runtime.pool.REGION_BYTES", 1 << 30)
    pool = Pool()
    for sizes in ([1] * 8, [8], [2, 5, 1]):
        [take(pool, megabytes) for megabytes in sizes]
    assert pool.held_bytes <= 8 * MEGABYTE + PAGE_BYTES


@given(strategies.lists(strategies.integers(-8, 9), max_size=60), strategies.sampled_from([0, 12, 1024]))
def test_no_loan_meets_another_or_loses_its_numbers_to_a_release(steps, region):
    pool, kept = Pool(), {}
    with mock.patch("fuseline.runtime.pool.REGION_BYTES", region * MEGABYTE):
        for number, step in enumerate(steps, 1):
            if step > 0:
                kept[number] = pool.lend(step * 150_001)
                kept[number].fill(number)
            elif step == 0:
                pool.release()
            elif kept:
                del kept[list(kept)[step % len(kept)]]
    assert all((block == number).all() for number, block in kept.items())
    kept.clear()
    pool.release()
    assert pool.held_bytes == pool.lent_bytes == 0


@pytest.mark.parametrize("count", [1, 100, 300])
def test_addresses_are_reserved_in_proportion_to_their_use(count):
    pool = Pool()
    kept = [pool.lend(MEGABYTE) for _ in range(count)]
    assert sum(len(region.memory) for region in pool._regions.values()) <= max(64, 3.1 * len(kept)) * MEGABYTE


def test_release_frees_idle_blocks_and_forgets_the_peak():
    pool = Pool()
    kept = take(pool, 1).fill_(7)
    take(pool, 100)
    pool.release()
    assert pool.held_bytes == MEGABYTE
    for megabytes in range(2, 9):
        take(pool, megabytes)
    assert pool.held_bytes <= 1.5 * 9 * MEGABYTE and (kept == 7).all()


def test_running_out_of_memory_gives_back_idle_blocks_and_leaves_the_bound_as_it_was():
    pool = Pool()
    take(pool, 1)
    with pytest.raises(RuntimeError, match=f"allocate {1 << 50} bytes"):
        take(pool, 1 << 30)
    assert pool.held_bytes == 0
    for megabytes in range(1, 9):
        take(pool, megabytes)
    assert pool.held_bytes <= 12 * MEGABYTE


def test_ctrl_c_at_any_instruction_loses_no_block_and_lends_none_twice():
    def interrupt(frame, event, _):
        frame.f_trace_opcodes = True
        if frame.f_code.co_filename != inspect.getfile(Pool):
            return None
        if event == "opcode" and next(countdown) == 0:
            raise KeyboardInterrupt
        return interrupt

    earlier = sys.gettrace()
    for position in count():
        pool, countdown = Pool(), count(position, -1)
        kept = [take(pool, 1)]
        take(pool, 1)
        sys.settrace(interrupt)
        try:
            take(pool, 1), take(pool, 3)
            break
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(earlier)
        # Unlike a signal, a tracer can also strike between a `with` block and the release of its lock.
        pool.reset_lock()
        assert pool.lent_bytes == MEGABYTE
        kept += [take(pool, 1) for _ in range(3)]
        assert len({tensor.data_ptr() for tensor in kept}) == 4
    assert position > 100
