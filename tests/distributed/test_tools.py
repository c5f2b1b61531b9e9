"""`explain` on global models, and `predict` for ranks that are not there."""

import json
import math

import pytest
import torch
from torch import nn
from volumes import spatial, spread

import fuseline
from fuseline.distributed import placement, sbp

SHAPE = (1, 4, 32, 12, 10)


def network():
    first = [nn.Conv3d(4, 56, 3, padding=1), nn.InstanceNorm3d(56), nn.ReLU()]
    return nn.Sequential(*first, nn.Conv3d(56, 56, 3, 2, 1), nn.ReLU(), nn.ConvTranspose3d(56, 2, 2, 2))


def explained():
    model, x = spatial(network()), spread(torch.randn(SHAPE), placement.all("cpu"), sbp.split(2))
    report = fuseline.explain(model, x)
    assert all(parameter.grad is None for parameter in model.parameters())
    assert report.convolutions == report.convolutions_in_kernels == 3
    return json.loads(json.dumps(report.to_dict()))["ranks"], str(report)


def test_explain_shows_each_ranks_bytes_and_predict_foresees_the_traffic(on_spatial_ranks):
    (ranks, text), (others, _) = on_spatial_ranks(2, explained)
    weights = sum(parameter.nbytes for parameter in network().parameters())
    assert ranks == others and [each["rank"] for each in ranks] == [0, 1] and "Rank 1: " in text
    assert all(each["state_bytes"] == weights and each["peak_bytes"] > weights for each in ranks)
    first, second = ({each["kind"]: each for each in rank["traffic"]} for rank in ranks)
    # Both send a plane of the input and of the first gradient. The strided layer's go one way in each pass.
    assert first["halos"]["bytes"] == 4 * 120 * (4 + 56 + 56)
    assert second["halos"]["bytes"] == 4 * 120 * (4 + 56) + 4 * 30 * 56
    assert first["sums"]["bytes"] == weights and first["statistics"]["messages"] == 2
    predicted = fuseline.predict(network(), SHAPE, ranks=2, split=2)
    assert math.isclose(predicted.sent_bytes, sum(each["bytes"] for each in first.values()), rel_tol=0.05)


def test_a_prediction_follows_the_ranks_and_the_link():
    model, shape = network(), (8, 4, 64, 64, 64)
    alone = fuseline.predict(model, shape, threads=1)
    assert alone.communication_seconds == alone.sent_bytes == 0
    for split in (0, 2):
        four, slow, late = (
            fuseline.predict(model, shape, threads=1, ranks=4, split=split, **link)
            for link in ({}, {"bandwidth": 1e6}, {"latency": 0.1})
        )
        assert alone.step_seconds / 4.5 < four.step_seconds < alone.step_seconds / 3
        assert alone.peak_bytes / 4.5 < four.peak_bytes < alone.peak_bytes / 3
        assert slow.step_seconds > slow.sent_bytes / 1e6 and slow.communication_seconds > four.communication_seconds
        assert late.communication_seconds > 0.6


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ranks": 0}, "ranks is 0"),
        ({"ranks": 2, "split": 1}, "split is 1"),
        ({"ranks": 2, "split": 5}, "spatial axis from 2 to 4"),
        ({"ranks": 2, "bandwidth": 0}, "the bandwidth is 0"),
        ({"ranks": 2, "latency": math.nan}, "the latency nan"),
    ],
)
def test_a_cluster_that_cannot_be_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        fuseline.predict(network(), SHAPE, **options)
