"""Every conversion keeps the logical value, and passes the right gradient back."""

import copy
import itertools
import pickle

import pytest
import torch
from torch import distributed, nn
from torch.distributed.tensor import DTensor

import fuseline
from fuseline.distributed import placement, sbp, to_consistent, to_global, to_local

KINDS = [sbp.broadcast, sbp.split(0), sbp.split(1), sbp.partial_sum]
SHAPE = (5, 3, 2)


def whole(tensor):
    return to_local(to_global(tensor, placement.all("cpu"), sbp.broadcast))


def spread(tensor, where, layout):
    return to_global(to_global(tensor, placement.all("cpu"), sbp.broadcast), where, layout)


def scrambled(value, where, layout):
    """`value` as a global leaf made by DTensor itself, in which no term of a sum is zero."""
    mesh = spread(value, where, layout).device_mesh
    piece, place = value, mesh.get_coordinate()
    for index, size, each in zip(place or (), mesh.shape, layout, strict=False):
        if each.is_shard():
            length = -(-piece.shape[each.dim] // size)
            piece = piece.movedim(each.dim, 0)[index * length : (index + 1) * length].movedim(0, each.dim)
        elif each.is_partial():
            piece = piece - (size - 1) if index == 0 else torch.ones_like(piece)
    return DTensor.from_local(
        piece.contiguous(), mesh, layout, shape=value.shape, stride=value.stride()
    ).requires_grad_()


def every_conversion(source_ranks, target_ranks):
    source, target = placement("cpu", source_ranks), placement("cpu", target_ranks)
    layouts = [list(itertools.product(KINDS, repeat=torch.tensor(r).dim())) for r in (source_ranks, target_ranks)]
    pairs = list(itertools.product(*layouts))
    for index, (before, after) in enumerate(pairs):
        # Whole numbers make every sum exact.
        value, gradient = torch.randint(-9, 10, (2, *SHAPE)).float()
        x = scrambled(value, source, before)
        y = to_global(x, target, after)
        assert (placement.of(y), y.placements, y.shape) == (target, after, SHAPE)
        if distributed.get_rank() in torch.tensor(target_ranks):
            assert y.full_tensor().equal(value), (before, after)
        else:
            assert to_local(y).numel() == 0
        y.backward(scrambled(gradient, target, layouts[1][index % 7 % len(layouts[1])]).detach())
        assert placement.of(x.grad) == source
        assert whole(x.grad).equal(gradient), (before, after)
    return len(pairs)


GRID = [[0, 1], [2, 3]]


@pytest.mark.parametrize(
    ("size", "source", "target"),
    [
        (2, [0, 1], [0, 1]),
        (3, [0, 1, 2], [0, 1, 2]),
        (4, [0, 1, 2, 3], [0, 1, 2, 3]),
        (4, GRID, GRID),
        (2, [0], [1]),
        (4, [0, 1], [2, 3]),
        (4, [0, 1, 2], [1, 3]),
        (4, GRID, [1, 2, 3]),
        (4, [0, 3], GRID),
    ],
    ids=str,
)
def test_every_sbp_to_every_other(on_ranks, size, source, target):
    assert min(on_ranks(size, every_conversion, source, target)) >= 16


def pieces_of_any_length(lengths):
    value = torch.randn(2, sum(lengths), 3)
    own = value.split(lengths, 1)[distributed.get_rank()].clone().requires_grad_()
    x = to_global(own, placement.all("cpu"), sbp.split(1))
    assert x.shape == value.shape and x.full_tensor().equal(value)
    x.square().sum().backward()
    assert own.grad.equal(2 * own)
    return to_local(x).shape[1]


@pytest.mark.parametrize(
    ("given", "held"),
    [([3, 2], [3, 2]), ([0, 1, 6], [3, 3, 1]), ([2, 1, 1, 1], [2, 2, 1, 0]), ([0, 0], [0, 0])],
    ids=str,
)
def test_uneven_pieces_make_one_shape_on_all_ranks(on_ranks, given, held):
    assert on_ranks(len(given), pieces_of_any_length, given) == held


def pieces_on_a_grid():
    where, value, (row, column) = placement("cpu", GRID), torch.randn(5, 4), divmod(distributed.get_rank(), 2)
    tile = value.split([1, 4])[row].split([3, 1], 1)[column]
    assert whole(to_global(tile, where, (sbp.split(0), sbp.split(1)))).equal(value)
    assert whole(to_global(value.split([2, 0, 1, 2])[2 * row + column], where, (sbp.split(0),) * 2)).equal(value)
    own = torch.full((2,), distributed.get_rank() + 1.0, requires_grad=True)
    total = to_global(own, where, (sbp.broadcast, sbp.partial_sum))
    (3 * total).sum().backward()
    return whole(total).tolist(), own.grad.tolist()


def test_local_pieces_on_a_grid(on_ranks):
    assert on_ranks(4, pieces_on_a_grid) == [([3, 3], [3, 3])] * 2 + [([3, 3], [0, 0])] * 2


def copies_that_differ():
    own = torch.full((2,), distributed.get_rank() + 1.0)
    copies = to_global(own, placement.all("cpu"), sbp.broadcast).requires_grad_()
    (to_local(copies) * own).sum().backward()
    terms = to_global(copies.detach(), sbp=sbp.partial_sum)
    return to_local(copies).tolist(), own.tolist(), whole(copies.grad).tolist(), to_local(terms).tolist()


def test_the_first_ranks_copy_counts_and_the_copies_gradients_add_up(on_ranks):
    first, second = on_ranks(2, copies_that_differ)
    assert first == ([1, 1], [1, 1], [3, 3], [1, 1])
    assert second == ([1, 1], [2, 2], [3, 3], [0, 0])


def numbers():
    rank, everywhere = distributed.get_rank(), placement.all("cpu")
    x = to_global(torch.arange(5.0).split([3, 2])[rank], everywhere, sbp.split(0))
    elsewhere = to_global(x, placement("cpu", [1]))
    if rank == 0:
        with pytest.raises(RuntimeError, match="outside placement"):
            (elsewhere.sum() > 0).item()
    return x.sum().item(), x.mean().item(), whole(x.max()).item(), str(elsewhere.sum().item())


def test_reading_a_number_gives_the_wholes_and_never_a_ranks_own(on_ranks):
    assert on_ranks(2, numbers) == [(10, 2, 4, "nan"), (10, 2, 4, "10.0")]


def any_dtype_and_layout():
    where = placement.all("cpu")
    value = torch.randn(3, 4, 2, 3, 2).contiguous(memory_format=torch.channels_last_3d)
    for tensor in (value, value.bfloat16(), value > 0, value.long(), (value * 1j).conj(), value[..., 0], value.sum()):
        moved = whole(spread(tensor, where, sbp.split(-1) if tensor.dim() else sbp.broadcast))
        assert moved.equal(tensor) and moved.dtype == tensor.dtype
    piece = to_local(spread(value, where, sbp.split(0)))
    assert piece.is_contiguous(memory_format=torch.channels_last_3d)


def test_any_dtype_and_layout_travels(on_ranks):
    on_ranks(2, any_dtype_and_layout)


def disagree(what):
    odd = distributed.get_rank() == 1
    tensor = torch.ones(2, 3 + (odd and what == "shape"), dtype=torch.float64 if odd and what == "dtype" else None)
    where = placement("cpu", [0, 1] if odd and what == "placement" else [0, 1, 2])
    with pytest.raises(ValueError) as error:
        to_global({"x": tensor}, where, sbp.broadcast if odd and what == "sbp" else sbp.split(0))
    assert whole(torch.ones(1)) == 1, "the world still works"
    return str(error.value)


@pytest.mark.parametrize(
    ("what", "message"),
    [
        (
            "shape",
            "the shape of ['x']: (2, 3) on ranks 0, 2, (2, 4) on rank 1; only the axes that are split may differ",
        ),
        ("dtype", "the dtype of ['x']: torch.float32 on ranks 0, 2, torch.float64 on rank 1"),
        ("sbp", "the sbp of ['x']"),
        ("placement", "placement('cpu', [0, 1]) on rank 1"),
    ],
)
def test_ranks_that_disagree_all_get_the_same_error(on_ranks, what, message):
    (error,) = set(on_ranks(3, disagree, what))
    assert message in error


def bad_arguments():
    where, x = placement.all("cpu"), torch.ones(2)
    for error, message, call in [
        (ValueError, "no rank 2 in a world of 2", lambda: placement("cpu", [0, 2])),
        (ValueError, "rising", lambda: placement("cpu", [1, 0])),
        (ValueError, "equal length", lambda: placement("cpu", [[0], [1, 2]])),
        (ValueError, "'gpu'", lambda: placement("gpu", [0])),
        (ValueError, "needs both", lambda: to_global(x, where)),
        (ValueError, "cannot be split along axis 1", lambda: to_global(x, where, sbp.split(1))),
        (ValueError, "one for each axis", lambda: to_global(x, where, [sbp.broadcast] * 2)),
        (TypeError, "sbp.split", lambda: to_global(x, where, sbp.split)),
        (TypeError, "expected a placement", lambda: to_global(x, [0, 1], sbp.broadcast)),
        (TypeError, "got int", lambda: to_global(3, where, sbp.broadcast)),
        (ValueError, "is global", lambda: fuseline.verify(to_global(nn.Linear(2, 2), where, sbp.broadcast), x)),
        (TypeError, "local already", lambda: to_local(x)),
        (ValueError, "no values yet", lambda: to_global(nn.LazyLinear(2), where, sbp.broadcast)),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert {where, placement("cpu", range(2)), pickle.loads(pickle.dumps(where))} == {placement("cpu", [0, 1])}


def test_bad_arguments(on_ranks):
    on_ranks(2, bad_arguments)


def tied():
    torch.manual_seed(distributed.get_rank())
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 3))
    model[2].weight = model[0].weight
    model[0].bias.requires_grad_(False)
    model(torch.randn(4, 3)).square().sum().backward()
    return model


def module_there_and_back():
    model, where = tied(), placement.all("cpu")
    before, gradient = copy.deepcopy(model.state_dict()), model[0].weight.grad.clone()
    assert to_global(model, where, sbp.broadcast) is model
    to_global(model, sbp=lambda tensor: sbp.split(0) if tensor.dim() == 2 else sbp.broadcast)
    assert model[2].weight is model[0].weight and model[0].weight.placements == (sbp.split(0),)
    assert isinstance(model[0].weight, nn.Parameter) and not model[0].bias.requires_grad
    to_local(to_global(model, sbp=sbp.broadcast))
    assert model[2].weight is model[0].weight and type(model[0].weight) is nn.Parameter
    return before, gradient, model.state_dict(), model[0].weight.grad


def test_a_module_takes_the_first_ranks_state_and_tied_weights_stay_tied(on_ranks):
    first, second = on_ranks(2, module_there_and_back)
    assert not first[1].equal(second[1])
    for rank in (first, second):
        torch.testing.assert_close(rank[2:], first[:2], rtol=0, atol=0)


def stale_parameters():
    model, where = tied(), placement.all("cpu")
    optimizer = torch.optim.SGD(model.parameters())
    to_global(model[0], where, sbp.broadcast)
    with pytest.raises(ValueError, match="tied to weight"):
        to_global(model[2], where, sbp.broadcast)
    optimizer.zero_grad()
    with pytest.raises(RuntimeError, match="build the optimizer after"):
        optimizer.step()
    model = tied()
    to_global([model[0], model[2]], where, sbp.broadcast)
    assert model[2].weight is model[0].weight


def test_what_would_silently_train_nothing_or_untie_weights_is_an_error(on_ranks):
    on_ranks(2, stale_parameters)


def methods():
    where, layer = placement.all("cpu"), fuseline.nn.FusedBatchNorm1d(3)
    assert isinstance(layer.to_global(where, sbp.broadcast).weight, DTensor)
    assert not isinstance(layer.to_local().running_mean, DTensor)
    for old in (layer.to_consistent, lambda *arguments: to_consistent(layer, *arguments)):
        with pytest.warns(FutureWarning, match="old name of to_global") as caught:
            assert isinstance(old(where, sbp.broadcast).weight, DTensor)
        assert caught[0].filename == __file__


def test_our_modules_have_methods_and_the_old_name_warns(on_ranks):
    on_ranks(2, methods)
