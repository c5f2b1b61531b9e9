"""Other people's networks, as their libraries build them. Needs `monai` and `transformers`."""

from monai.networks import nets


def unet():
    return nets.UNet(3, 1, 4, channels=(16, 32, 64, 128, 256), strides=(2, 2, 2, 2), num_res_units=2)


def basic_unet():
    return nets.BasicUNet(3, 1, 4)


def dynunet():
    strides = [1, 2, 2, 2, 2]
    return nets.DynUNet(3, 1, 4, kernel_size=[3] * 5, strides=strides, upsample_kernel_size=strides[1:])


def segresnet():
    return nets.SegResNet(3, in_channels=1, out_channels=4)


def vnet():
    return nets.VNet(3, 1, 4)


def densenet121():
    return nets.DenseNet121(3, 1, 4)


def resnet18():
    return nets.resnet18(spatial_dims=3, n_input_channels=1, num_classes=4)


def resnet50():
    from transformers import ResNetForImageClassification

    return ResNetForImageClassification.from_pretrained("microsoft/resnet-50")


INPUTS = {
    unet: (2, 1, 96, 96, 96),
    basic_unet: (1, 1, 64, 64, 64),
    dynunet: (1, 1, 64, 64, 64),
    segresnet: (1, 1, 96, 96, 96),
    vnet: (1, 1, 48, 48, 48),
    densenet121: (2, 1, 64, 64, 64),
    resnet18: (2, 1, 48, 48, 48),
    resnet50: (8, 3, 224, 224),
}
