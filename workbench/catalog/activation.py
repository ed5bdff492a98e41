"""The kinds for torch's activation functions."""

from torch import nn

from workbench.catalog.registry import register

for cls in (
    nn.CELU,
    nn.ELU,
    nn.GLU,
    nn.Hardshrink,
    nn.Hardsigmoid,
    nn.Hardswish,
    nn.Hardtanh,
    nn.LeakyReLU,
    nn.LogSigmoid,
    nn.Mish,
    nn.PReLU,
    nn.ReLU,
    nn.ReLU6,
    nn.RReLU,
    nn.SELU,
    nn.Sigmoid,
    nn.SiLU,
    nn.Softplus,
    nn.Softshrink,
    nn.Softsign,
    nn.Tanh,
    nn.Tanhshrink,
):
    register(cls.__name__.lower(), cls, "activation", deterministic=cls is not nn.RReLU)

register("gelu", nn.GELU, "activation", choices={"approximate": ("none", "tanh")})
register("softmax", nn.Softmax, "activation", example={"dim": 1})
register("logsoftmax", nn.LogSoftmax, "activation", example={"dim": 1})
register("softmin", nn.Softmin, "activation", example={"dim": 1})
register("softmax2d", nn.Softmax2d, "activation", inputs=[(2, 3, 2, 2)])
register("threshold", nn.Threshold, "activation", example={"threshold": 0.1, "value": 0.0})
