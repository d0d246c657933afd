"""States as people have them. To add one, write a function here under `@state()`.

It builds a `Run` from scratch. Two calls under different seeds must give objects that stock torch
can resume one from the other.
"""

import collections
import copy
import dataclasses
import enum
import io
import warnings

import numpy as np
import torch
from torch import nn, optim
from torch.nn.utils import parametrizations, parametrize, prune
from torch.optim import lr_scheduler, swa_utils

ZOO = {}


@dataclasses.dataclass
class Entry:
    build: object
    slow: bool
    without: dict
    """The routes that do not apply, each with the reason."""


def state(*, slow=False, name=None, **without):
    def add(build):
        ZOO[name or build.__name__] = Entry(build, slow, without)
        return build

    return add


class Run:
    """`objects` are what is saved. `step` draws from torch's generator, and returns what it saw."""

    def __init__(self, model, optimizer=None, *, shape=(4, 8), forward=None, after=None, **others):
        self.model, self._shape, self._forward, self._after = model, shape, forward, after
        self.optimizer = (
            optim.AdamW(model.parameters(), lr=0.01) if optimizer is None else optimizer
        )
        self.objects = {"model": model, "optimizer": self.optimizer, **others}
        if self.optimizer is False:
            del self.objects["optimizer"]

    def step(self):
        inputs = torch.randn(self._shape)

        def closure():
            self.model.zero_grad()
            loss = (self._forward or self.model)(inputs).float().square().mean()
            if loss.requires_grad:
                loss.backward()
            return loss

        if isinstance(self.optimizer, optim.LBFGS):
            loss = self.optimizer.step(closure)
        else:
            loss = closure()
            self.optimizer and self.optimizer.step()
        return [loss.detach(), self._after and self._after()]


def mlp(width=8):
    return nn.Sequential(nn.Linear(width, 2 * width), nn.Tanh(), nn.Linear(2 * width, width))


def convolutions(kind=nn.Conv2d):
    return nn.Sequential(kind(3, 6, 3), nn.ReLU(), kind(6, 4, 2), kind(4, 2, 1))


def tokens(inputs):
    return (inputs.abs() * 5).long() % 10


# Optimizers and schedulers.

OPTIMIZERS = {
    "SGD": {"lr": 0.1, "momentum": 0.9, "nesterov": True},
    "Adam": {"amsgrad": True},
    "AdamW": {"fused": True},
    "NAdam": {"foreach": True},
    "RMSprop": {"momentum": 0.5, "centered": True},
    "LBFGS": {"max_iter": 2, "history_size": 3},
    **{it: {} for it in ("Adadelta", "Adafactor", "Adagrad", "Adamax", "ASGD", "RAdam", "Rprop")},
}
for kind, options in OPTIMIZERS.items():

    @state(name=kind)
    def _(kind=kind, options=options):
        return Run(model := mlp(), getattr(optim, kind)(model.parameters(), **options))


SCHEDULERS = {
    "MultiStepLR": lambda it: lr_scheduler.MultiStepLR(it, [2, 4]),
    "LambdaLR": lambda it: lr_scheduler.LambdaLR(it, lambda step: 0.9**step),
    "OneCycleLR": lambda it: lr_scheduler.OneCycleLR(it, 0.1, total_steps=20),
    "CyclicLR": lambda it: lr_scheduler.CyclicLR(it, 0.001, 0.1, step_size_up=2),
    "WarmRestarts": lambda it: lr_scheduler.CosineAnnealingWarmRestarts(it, 2, 2),
    "SWALR": lambda it: swa_utils.SWALR(it, 0.05, anneal_epochs=5),
    "SequentialLR": lambda it: lr_scheduler.SequentialLR(
        it, [lr_scheduler.LinearLR(it), lr_scheduler.MultiStepLR(it, [2])], [2]
    ),
    "ChainedScheduler": lambda it: lr_scheduler.ChainedScheduler(
        [lr_scheduler.ExponentialLR(it, 0.9), lr_scheduler.MultiStepLR(it, [4])], it
    ),
    "numpy_schedule": lambda it: lr_scheduler.LambdaLR(it, lambda step: np.cos(step / 9)),
}
for kind, make in SCHEDULERS.items():

    @state(name=kind)
    def _(make=make):
        model = mlp()
        groups = [{"params": model[2].parameters(), "lr": 0.1}, {"params": model[0].parameters()}]
        scheduler = make(optimizer := optim.Adam(groups, lr=0.01))
        return Run(model, optimizer, scheduler=scheduler, after=scheduler.step)


@state()
def plateau():
    scheduler = lr_scheduler.ReduceLROnPlateau(
        optim.Adam((model := mlp()).parameters()), patience=1
    )
    return Run(model, scheduler.optimizer, scheduler=scheduler, after=lambda: scheduler.step(1.0))


@state()
def muon():
    model = nn.Sequential(nn.Linear(8, 16, bias=False), nn.Linear(16, 8, bias=False))
    return Run(model, optim.Muon(model.parameters()))


@state()
def tensor_rate_and_names():
    model = mlp()
    return Run(model, optim.Adam(model.named_parameters(), lr=torch.tensor(0.01), foreach=False))


@state()
def sparse_adam():
    model = nn.Embedding(10, 4, sparse=True)
    return Run(model, optim.SparseAdam(model.parameters()), forward=lambda x: model(tokens(x)))


@state(dcp="DCP cannot save a sparse tensor")
def sparse_momentum():
    model = nn.Embedding(10, 4, sparse=True)
    optimizer = optim.SGD(model.parameters(), 0.1, momentum=0.9)
    return Run(model, optimizer, forward=lambda x: model(tokens(x)))


@state()
def frozen_and_unused():
    model = nn.ModuleList([mlp(), mlp()])
    model[0][0].requires_grad_(False)
    return Run(model, forward=model[0])


# Modules and parametrizations.


@state()
def norms():
    layers = nn.BatchNorm1d(8, momentum=None), nn.LayerNorm(8), nn.RMSNorm(8), nn.PReLU()
    return Run(nn.Sequential(nn.Linear(8, 8), *layers, nn.Dropout(0.2)))


@state()
def recurrent():
    return Run(model := nn.LSTM(8, 5, 2, bidirectional=True), forward=lambda x: model(x)[0])


@state()
def transformer():
    return Run(nn.TransformerEncoderLayer(8, 2, 16))


@state()
def tied():
    model = nn.Sequential(nn.Embedding(10, 4), nn.Linear(4, 10))
    model[1].weight = model[0].weight
    return Run(model, forward=lambda x: model(tokens(x)))


@state()
def complex_numbers():
    model = nn.Linear(8, 3, dtype=torch.cfloat)
    return Run(model, forward=lambda x: model(x.to(torch.cfloat)).abs())


@state(dcp="DCP fills only tensors that exist")
def lazy():
    return Run(nn.Sequential(nn.LazyLinear(6), nn.LazyBatchNorm1d(), nn.LazyLinear(2)))


for kind in ("weight_norm", "spectral_norm", "orthogonal"):

    @state(name=kind)
    def _(kind=kind):
        return Run(nn.Sequential(getattr(parametrizations, kind)(nn.Linear(8, 6)), nn.Linear(6, 2)))


@state()
def old_spectral_norm():
    return Run(nn.utils.spectral_norm(nn.Linear(8, 6)))


@state()
def pruned():
    prune.random_unstructured((model := mlp())[0], "weight", 0.5)
    return Run(model)


@state()
def own_parametrization():
    return Run(parametrize.register_parametrization(nn.Linear(8, 8), "weight", nn.Linear(8, 8)))


@state()
def averaged():
    average = swa_utils.AveragedModel(model := mlp())

    def after():
        average.update_parameters(model)
        return average(torch.ones(8)).detach()

    return Run(model, average=average, after=after)


@state(dcp="DCP fills only tensors of the saved shape")
def quantization_aware():
    model = mlp()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model.qconfig = torch.ao.quantization.get_default_qat_qconfig("fbgemm", version=0)
        return Run(torch.ao.quantization.prepare_qat(model))


for kind in ("default_dynamic_qconfig", "per_channel_dynamic_qconfig"):

    @state(name=kind, dcp="DCP cannot save a quantized tensor")
    def _(kind=kind):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            config = {nn.Linear: getattr(torch.ao.quantization, kind)}
            frozen = torch.ao.quantization.quantize_dynamic(mlp(), config)
        return Run(nn.Sequential(frozen, nn.Linear(8, 2)))


for layout in ("sparse_coo", "sparse_csr", "sparse_csc"):

    @state(name=layout, dcp="DCP cannot save a sparse tensor")
    def _(layout=layout):
        model = mlp()
        graph = torch.randn(4, 4) * torch.eye(4)[torch.randperm(4)]
        model.register_buffer("graph", graph.to_sparse(layout=getattr(torch, layout)))
        return Run(model, forward=lambda x: model(model.graph @ x))


# Memory formats and precision.


@state()
def channels_last():
    model = convolutions().to(memory_format=torch.channels_last)
    return Run(model, optim.AdamW(model.parameters(), 0.01, fused=True), shape=(2, 3, 6, 6))


@state()
def channels_last_3d():
    model = convolutions(nn.Conv3d).to(memory_format=torch.channels_last_3d)
    optimizer = optim.SGD(model.parameters(), 0.1, momentum=0.9, fused=True)
    return Run(model, optimizer, shape=(2, 3, 5, 5, 5))


@state()
def transposed():
    model = mlp()
    model[0].weight = nn.Parameter(torch.randn(8, 16).T)
    return Run(model, optim.Adam(model.parameters(), 0.01, fused=True))


@state()
def bfloat16():
    model = mlp().bfloat16()
    return Run(model, forward=lambda x: model(x.bfloat16()))


for enabled in (True, False):

    @state(name=f"scaler_{'on' if enabled else 'off'}")
    def _(enabled=enabled):
        model, scaler = mlp(), torch.amp.GradScaler("cpu", growth_interval=2, enabled=enabled)
        run = Run(model, scaler=scaler)

        def step():
            model.zero_grad()
            with torch.autocast("cpu", torch.float16):
                loss = model(torch.randn(4, 8)).float().square().mean()
            scaler.scale(loss).backward()
            scaler.step(run.optimizer)
            scaler.update()
            return [loss.detach(), scaler.get_scale()]

        run.step = step
        return run


# Objects of people's own.


class Phase(enum.Enum):
    WARM = 1
    COLD = 2


@dataclasses.dataclass
class ProgressCallback:
    phase: Phase
    recent: collections.deque


class Config(dict):
    def __getattr__(self, name):
        if name == "__getstate__":  # Python 3.10 would call the None, and so could not pickle it.
            raise AttributeError(name)
        return self.get(name)


class Noting(nn.Linear):
    """Its extra state is what `make` gives for a count, and `count` takes back."""

    def __init__(self, make, count):
        super().__init__(8, 2)
        self.calls, self._make, self._count = 0, make, count

    def forward(self, inputs):
        self.calls += 1
        return super().forward(inputs) * self.calls

    def get_extra_state(self):
        return self._make(self.calls)

    def set_extra_state(self, state):
        self.calls = self._count(state)


PLAIN = "`weights_only` opens only a plain equivalent"
NO_INSTANCE = "Lightning's state has no instance of the class"


@state(export=PLAIN, load=PLAIN)
def extra_state_in_a_buffer():
    return Run(Noting(lambda n: io.BytesIO(bytes([n])), lambda it: it.getvalue()[0]))


@state(dcp="DCP fills only tensors of the saved shape")
def extra_state_that_grows():
    return Run(Noting(torch.ones, len))


@state(export=PLAIN, load=PLAIN, strategy=NO_INSTANCE)
def extra_state_with_classes():
    def make(calls):
        return Config(at=ProgressCallback(Phase(1 + calls % 2), collections.deque([calls], 3)))

    return Run(Noting(make, lambda it: it.at.recent[-1] + (it.at.phase is None)))


class Noise:
    def __init__(self):
        self.torch = torch.Generator().manual_seed(int(torch.randint(99, ())))
        self.numpy = np.random.RandomState(int(torch.randint(99, ())))
        self.seen = collections.Counter()

    def draw(self):
        self.seen[len(self.seen) % 2] += 1
        return [torch.rand(1, generator=self.torch), self.numpy.rand(), self.seen[0]]

    def state_dict(self):
        return copy.deepcopy(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


@state(export=PLAIN, load=PLAIN)
def generators():
    return Run(mlp(), noise=(noise := Noise()), after=noise.draw)


class Lookahead:
    def __init__(self, optimizers):
        self.optimizers = optimizers

    def step(self):
        for optimizer in self.optimizers:
            optimizer.step()

    def state_dict(self):
        return {"each": [optimizer.state_dict() for optimizer in self.optimizers]}

    def load_state_dict(self, state):
        for optimizer, saved in zip(self.optimizers, state["each"], strict=True):
            optimizer.load_state_dict(saved)


@state()
def an_optimizer_for_each_parameter():
    model = mlp()
    return Run(model, Lookahead([optim.Adam([it], 0.01) for it in model.parameters()]))


class Tagged(torch.Tensor):
    """A subclass with its own memory, like MONAI's and torchvision's."""


@state(dcp="DCP fills the elements alone")
def plain_subclass():
    torch.serialization.add_safe_globals([Tagged])
    model = mlp()
    model.register_buffer("shift", torch.randn(8).as_subclass(Tagged))
    model.shift.unit = "mm"
    return Run(model, forward=lambda x: model(x + model.shift.as_subclass(torch.Tensor)))
