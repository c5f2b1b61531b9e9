import torch

from fuseline.compiler.cpu.pool import Pool

MEGABYTE = 1 << 20


def take(pool, megabytes):
    return pool.empty((megabytes * MEGABYTE // 4,), (1,), torch.float32)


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
    tensor = pool.empty((1000, 512), (1, 1000), torch.float32)
    assert tensor.data_ptr() % 64 == 0
    assert tensor.stride() == (1, 1000)
    assert tensor.untyped_storage().nbytes() == tensor.nbytes
    assert tensor._base is None


def test_ever_larger_requests_do_not_pile_up():
    pool = Pool()
    for megabytes in range(1, 41):
        take(pool, megabytes)
    assert pool.held_bytes <= 60 * MEGABYTE
