from torch import nn

from workbench.catalog.registry import register

for cls in (
    nn.CELU,
    nn.ELU,
    nn.GLU,
    nn.Hardsigmoid,
    nn.Hardswish,
    nn.LeakyReLU,
    nn.LogSigmoid,
    nn.Mish,
    nn.PReLU,
    nn.ReLU,
    nn.ReLU6,
    nn.SELU,
    nn.Sigmoid,
    nn.SiLU,
    nn.Softplus,
    nn.Softsign,
    nn.Tanh,
):
    register(cls.__name__.lower(), cls, "activation")

register("gelu", nn.GELU, "activation", choices={"approximate": ("none", "tanh")})
register("softmax", nn.Softmax, "activation", example={"dim": 1})
register("logsoftmax", nn.LogSoftmax, "activation", example={"dim": 1})
