"""Real uses of real networks."""

import pytest
import torch
from support import assert_same_use, gradients, import_monai
from torch import nn

from fuseline.ir.kernels import Correlate, CorrelateGradient

monai = import_monai()
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


@pytest.mark.parametrize("kind", ["GradCAM", pytest.param("GradCAMpp", marks=pytest.mark.slow)])
def test_grad_cam(kind):
    def use(model, random):
        camera = getattr(monai.visualize, kind)(model, "features.denseblock1.denselayer2.layers.conv2")
        return [camera.compute_map(random(1, 1, 24, 24, 24), class_idx=index) for index in (0, 1)]

    model = monai.networks.nets.DenseNet(3, 1, 2, 8, 4, (2, 1), act="elu").eval()
    assert len(assert_same_use(model, use).kernels(CorrelateGradient)) == 2 * 9


def test_a_wgan_gp_step():
    def use(pair, random):
        (generator, critic), real = pair, random(2, 1, 16, 16, 16)
        fake, share = generator(random(2, 6)), random(2, 1, 1, 1, 1).sigmoid()
        mixed = (share * real + (1 - share) * fake.detach()).requires_grad_()
        (slope,) = torch.autograd.grad(critic(mixed).sum(), mixed, create_graph=True)
        penalty = (slope.flatten(1).norm(dim=1) - 1).square().mean()
        (critic(fake.detach()).mean() - 0.9 * critic(real).mean() + 10 * penalty).backward()
        own = [gradient.clone() for gradient in gradients(critic)]
        (-critic(fake).mean()).backward()
        return penalty, own, gradients(generator)

    options = {"act": "elu", "bias": False, "num_res_units": 0}
    generator = monai.networks.nets.Generator((6,), (8, 4, 4, 4), (8, 1), (2, 2), **options)
    critic = monai.networks.nets.Critic((1, 16, 16, 16), (8, 8, 4), (2, 2, 1), dropout=None, **options)
    assert assert_same_use(nn.ModuleList([generator, critic]), use).kernels(CorrelateGradient)


@pytest.mark.slow
def test_swin_unetr_with_checkpoints_keeps_no_more_than_eager():
    def use(model, random):
        def pack(tensor):
            sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes() // tensor.itemsize
            return tensor

        sizes = {}
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            output = model(random(1, 1, 64, 64, 64))
        kept.append(sum(sizes.values()))
        output.backward(random(*output.shape))
        return output, torch.cat([gradient.flatten() for gradient in gradients(model)])

    kept, model = [], monai.networks.nets.SwinUNETR(1, 2, feature_size=12, use_checkpoint=True)
    # No sign may flip on rounding.
    for block in (module for module in model.modules() if hasattr(module, "lrelu")):
        block.lrelu = nn.SiLU(inplace=True)
    assert assert_same_use(model, use).kernels(Correlate)
    eager, ours = kept
    assert ours <= eager
