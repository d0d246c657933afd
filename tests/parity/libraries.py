"""The part of the zoo that comes from other libraries."""

import functools
import importlib.util
import sys
from pathlib import Path

import torch
from torch import nn

from harness import needs
from tests.parity.zoo import Run, mlp, state

state = functools.partial(state, slow=True)
GROWS = "DCP fills only what a fresh object has"


def eagerly(run):
    """torchao compiles each step, which would take minutes and change nothing here."""
    step = run.step

    def uncompiled():
        with torch.compiler.set_stance("force_eager"):
            return step()

    run.step = uncompiled
    return run


for kind in ("AdamW8bit", "AdamW4bit", "AdamWFp8"):

    @state(name=f"torchao_{kind}")
    def _(kind=kind):
        optimizer = getattr(needs.module("torchao.optim"), kind)((model := mlp(64)).parameters())
        return eagerly(Run(model, optimizer, shape=(4, 64)))


for kind in ("Int8WeightOnly", "Int8DynamicActivationInt8Weight", "Float8WeightOnly"):

    @state(name=f"torchao_{kind}")
    def _(kind=kind):
        quantization, frozen = needs.module("torchao.quantization"), mlp(32).requires_grad_(False)
        quantization.quantize_(frozen, getattr(quantization, f"{kind}Config")())
        return Run(nn.Sequential(frozen, nn.Linear(32, 2)), shape=(32, 32))


@state(dcp="DCP cannot save this class")
def torchao_int8_training():
    training, model = needs.module("torchao.prototype.quantized_training"), mlp(32)
    torch.serialization.add_safe_globals([training.Int8QuantizedTrainingLinearWeight])
    needs.module("torchao.quantization").quantize_(
        model, training.int8_weight_only_quantized_training()
    )
    optimizer = needs.module("torchao.optim")._AdamW(model.parameters())
    return eagerly(Run(model, optimizer, shape=(4, 32)))


def float8_model(width=32):
    float8 = needs.module("torchao.float8")
    config = float8.Float8LinearConfig(enable_fsdp_float8_all_gather=True, emulate=True)
    return float8.convert_to_float8_training(mlp(width), config=config)


@state()
def torchao_float8_training():
    return Run(float8_model(), shape=(16, 32))


for kind in ("AdamW8bit", "Lion8bit", "AdamW32bit"):

    @state(name=f"bitsandbytes_{kind}")
    def _(kind=kind):
        optimizers, model = needs.module("bitsandbytes").optim, mlp(64)
        return Run(model, getattr(optimizers, kind)(model.parameters()), shape=(4, 64))


def llama():
    transformers = needs.module("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 32, "vocab_size": 50}
    config = transformers.LlamaConfig(num_hidden_layers=2, num_attention_heads=2, **sizes)
    return transformers.LlamaForCausalLM(config)


def language_run(model, parameters):
    def forward(inputs):
        return model(input_ids=(inputs.abs() * 10).long() % 50).logits

    return Run(model, torch.optim.AdamW(parameters, 0.01), forward=forward)


for kind, options in {"Lora": {"use_dora": True}, "IA3": {}, "Vera": {"r": 4}}.items():

    @state(name=f"peft_{kind}")
    def _(kind=kind, options=options):
        peft = needs.module("peft")
        model = peft.get_peft_model(llama(), getattr(peft, f"{kind}Config")(**options))
        return language_run(model, [it for it in model.parameters() if it.requires_grad])


@functools.cache
def timm():
    """timm imports torchvision, whose published builds find no operators in a CPU build of torch.

    So `make test-all` puts both in a folder of their own, where no other library meets them.
    """
    if not importlib.util.find_spec("timm"):
        for operator in ("nms", "qnms"):
            signature = "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor"
            torch.library.define(f"torchvision::{operator}", signature)
        sys.path.append(folder := str(Path(sys.prefix, "vision")))
        try:
            return needs.module("timm")
        finally:
            sys.path.remove(folder)  # Ranks that start later inherit the path.
    return needs.module("timm")


for kind in ("lookahead_adamw", "lamb", "adafactorbv", "madgrad", "adan"):

    @state(name=f"timm_{kind}")
    def _(kind=kind):
        model = timm().create_model("test_resnet", num_classes=3)
        model.to(memory_format=torch.channels_last)
        optimizer = needs.module("timm.optim").create_optimizer_v2(model, kind, 0.01, 0.1)
        scheduler = needs.module("timm.scheduler").CosineLRScheduler(optimizer, 9, warmup_t=2)
        average = needs.module("timm.utils").ModelEmaV3(model, 0.5)

        def after():
            scheduler.step(int(model.bn1.num_batches_tracked))
            average.update(model)
            return average(torch.ones(1, 3, 32, 32)).detach()

        others = {"scheduler": scheduler, "average": average}
        return Run(model, optimizer, shape=(2, 3, 32, 32), after=after, **others)


@state(dcp=GROWS)
def torchmetrics():
    library = needs.module("torchmetrics")
    metrics = library.MetricCollection(
        {"mean": library.MeanSquaredError(), "ranks": library.SpearmanCorrCoef()}
    )
    metrics.persistent(True)

    def after():
        metrics.update(torch.randn(5), torch.randn(5))
        return metrics.compute()

    return Run(mlp(), metrics=metrics, after=after)


for kind in ("LazyTensorStorage", "ListStorage"):

    @state(name=f"torchrl_{kind}", dcp=GROWS)
    def _(kind=kind):
        data, rows = needs.module("torchrl.data"), needs.module("tensordict").TensorDict
        buffer = data.ReplayBuffer(
            storage=getattr(data, kind)(8), sampler=data.SamplerWithoutReplacement()
        )

        def after():
            buffer.extend(rows(seen=torch.randn(3, 2), batch_size=[3]))
            return buffer.sample(2)["seen"]

        return Run(mlp(), buffer=buffer, after=after)


@state()
def torchrl_loss():
    modules, objectives = needs.module("torchrl.modules"), needs.module("torchrl.objectives")
    actor = modules.QValueActor(mlp(), in_keys=["observation"], action_space="one-hot")
    loss = objectives.DQNLoss(actor, action_space="one-hot", delay_value=True)
    updater, rows = objectives.SoftUpdate(loss, eps=0.5), needs.module("tensordict").TensorDict

    def forward(inputs):
        done = torch.zeros(4, 1, dtype=torch.bool)
        then = {"observation": inputs + 1, "reward": inputs[:, :1], "done": done}
        now = {"observation": inputs, "action": torch.eye(8)[:4].long(), "next": then}
        return loss(rows(now, batch_size=[4]))["loss"]

    return Run(loss, forward=forward, after=updater.step)
