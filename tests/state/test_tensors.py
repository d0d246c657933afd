"""A tensor's logical value is stored exactly, or the tensor is refused by name."""

import subprocess
import sys

import pytest
import torch
from torch import nn

import shardkeep
from harness import gpu
from shardkeep import CheckpointWarning, StateMismatchError, UnsupportedStateError
from shardkeep.common.schema import ITEM_SIZES
from tests.support.same import assert_same, bits

pytestmark = pytest.mark.filterwarnings("ignore:.*(experimental|beta|prototype|deprecated)")

VIEWS = {
    "whole": lambda t: t,
    "transposed": lambda t: t.T,
    "stepped": lambda t: t[1::2, ::3],
    "column": lambda t: t[:, 2],
    "0-d": lambda t: t[1, 1],
    "empty": lambda t: t[:0],
    "expanded": lambda t: t[:1].expand(3, -1),
    "windows": lambda t: t[0].unfold(0, 3, 1),
}


def noise(dtype, seed):
    """Any bits at all, so NaNs with payloads too."""
    generator = torch.Generator().manual_seed(seed)
    size, most = (4, 6 * dtype.itemsize), 2 if dtype is torch.bool else 256
    drawn = torch.randint(most, size, dtype=torch.uint8, generator=generator, device="cpu")
    return drawn.to(gpu.DEVICE).view(dtype)


@pytest.mark.parametrize("name", [name for name in ITEM_SIZES if hasattr(torch, name)])
def test_every_dtype_is_exact_under_any_strides(name, tmp_path):
    dtype = getattr(torch, name)
    saved = {key: view(noise(dtype, 0)) for key, view in VIEWS.items()}
    shardkeep.save(saved, tmp_path / "saved")
    live = {key: view(noise(dtype, 1)) for key, view in VIEWS.items()}
    state = dict(live)
    shardkeep.restore(tmp_path / "saved", state)
    assert_same(state, saved)
    assert all(state[key] is live[key] for key in live if key != "expanded")
    shardkeep.export(tmp_path / "saved", tmp_path / "file.pt")
    assert_same(torch.load(tmp_path / "file.pt", weights_only=True), saved)


def test_lazily_conjugated_and_negated_views_store_their_logical_value(tmp_path):
    def make(seed):
        z, w = (torch.randn(3, dtype=torch.complex64) + seed for _ in range(2))
        return {"z": z, "conjugate": z.conj(), "negated": w.conj().imag}

    saved, state = make(0), make(1)
    shardkeep.save(saved, tmp_path)
    shardkeep.restore(tmp_path, state)
    assert_same(state, saved)
    assert_same(shardkeep.load(tmp_path), saved)


def test_filling_a_view_leaves_the_rest_of_its_memory_alone(tmp_path):
    shardkeep.save({"column": torch.ones(3)}, tmp_path)
    base = torch.zeros(3, 3)
    shardkeep.restore(tmp_path, {"column": base[:, 1]})
    assert base.tolist() == [[0, 1, 0]] * 3


def test_tensors_made_in_inference_mode_or_inside_a_graph_are_saved_and_filled(tmp_path):
    def make(value):
        with torch.inference_mode():
            frozen = torch.full((2, 2), value).T
        return {"frozen": frozen, "loss": torch.ones(2, requires_grad=True) * value}

    state = make(1.0)
    shardkeep.save(make(3.0), tmp_path)
    shardkeep.restore(tmp_path, state)
    assert_same(state, make(3.0))


class Scaled(torch.Tensor):
    """Like torchao's: the value is in inner tensors."""

    def __new__(cls, data, scale):
        self = torch.Tensor._make_wrapper_subclass(cls, data.shape)
        self.inner, self.scale = data, scale
        return self

    @classmethod
    def __torch_dispatch__(cls, *args, **kwargs):
        raise AssertionError("no operation should run")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (
            lambda: torch.quantize_per_tensor(torch.ones(2).cpu(), 0.1, 0, torch.quint4x2),
            "a quantized",
        ),
        (lambda: torch.nested.nested_tensor([torch.ones(1), torch.ones(2)]), "a nested tensor"),
        (lambda: Scaled(torch.ones(2, dtype=torch.int8), 0.5), "a tensor of the subclass Scaled"),
        (lambda: torch.empty(2, dtype=torch.bits8), "a tensor of torch.bits8"),
        (nn.UninitializedParameter, "a lazy parameter.*forward pass"),
    ],
)
def test_a_tensor_that_is_more_than_its_memory_is_refused_by_name(make, message, tmp_path):
    with pytest.raises(UnsupportedStateError, match=f"odd/0 is {message}"):
        shardkeep.save({"odd": [make()]}, tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_model_on_meta_is_refused_with_the_remedy_which_works(tmp_path):
    saved = nn.Linear(2, 2)
    shardkeep.save({"model": saved}, tmp_path)
    model = nn.Linear(2, 2, device="meta")
    with pytest.raises(UnsupportedStateError, match=r"model/weight is .* meta device.*to_empty"):
        shardkeep.restore(tmp_path, {"model": model})
    shardkeep.restore(tmp_path, {"model": model.to_empty(device="cpu")})
    assert_same(model.state_dict(), saved.state_dict())


def test_a_cast_warns_only_if_it_may_lose_precision(tmp_path):
    saved = torch.randn(5)
    shardkeep.save({"x": saved}, tmp_path)
    wide, narrow = torch.empty(5, dtype=torch.float64), torch.empty(5, dtype=torch.bfloat16)
    shardkeep.restore(tmp_path, {"x": wide})
    with pytest.warns(CheckpointWarning, match=r"x \(torch.float32 to torch.bfloat16\)"):
        shardkeep.restore(tmp_path, {"x": narrow})
    assert_same([wide, narrow], [saved.double(), saved.bfloat16()])


def pair(tied):
    model = nn.Sequential(nn.Linear(100, 100, bias=False), nn.Linear(100, 100, bias=False))
    model[1].weight = model[0].weight if tied else model[1].weight
    return model


def test_tied_tensors_are_stored_once_and_stay_tied(tmp_path):
    saved, model = pair(True), pair(True)
    assert shardkeep.save({"model": saved}, tmp_path).nbytes < 1.5 * saved[0].weight.nbytes
    shardkeep.restore(tmp_path, {"model": model})
    assert_same(model.state_dict(), saved.state_dict())
    loaded = shardkeep.load(tmp_path, only="model")
    assert loaded["0.weight"] is loaded["1.weight"]
    with pytest.warns(CheckpointWarning, match="were tied when saved"):
        shardkeep.restore(tmp_path, {"model": pair(False)})


def test_tensors_that_are_tied_only_here_must_have_been_saved_equal(tmp_path):
    saved, model = pair(False), pair(True)
    before = bits(model[0].weight)
    shardkeep.save({"model": saved}, tmp_path)
    with pytest.raises(StateMismatchError, match=r"model/1.weight differs from model/0\.weight"):
        shardkeep.restore(tmp_path, {"model": model})
    assert bits(model[0].weight) == before
    saved[1].weight.data.copy_(saved[0].weight)
    shardkeep.save({"model": saved}, tmp_path)
    shardkeep.restore(tmp_path, {"model": model})
    assert_same(model.state_dict(), saved.state_dict())


def test_empty_tensors_are_not_taken_for_tied(tmp_path):
    shardkeep.save({"a": torch.empty(0), "b": torch.empty(0)}, tmp_path)
    loaded = shardkeep.load(tmp_path)
    assert loaded["a"] is not loaded["b"]


def test_views_that_overlap_here_must_have_been_saved_in_agreement(tmp_path):
    saved, live = torch.randn(3, 3), torch.zeros(3, 3)
    shardkeep.save({"encoder": saved, "decoder": saved.T}, tmp_path)
    shardkeep.restore(tmp_path, {"encoder": live, "decoder": live.T})
    assert_same(live, saved)
    shardkeep.save({"encoder": saved, "decoder": torch.randn(3, 3)}, tmp_path)
    with pytest.raises(StateMismatchError, match="coder shares memory with another tensor"):
        shardkeep.restore(tmp_path, {"encoder": live, "decoder": live.T})


class Tracker:
    def __init__(self, **tensors):
        vars(self).update(tensors)

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


def test_an_object_gets_new_tensors_where_its_old_ones_are_views_of_others(tmp_path):
    saved = {key: torch.randn(size, 2000) for key, size in (("w", 2), ("all", 2), ("last", 1))}
    saved["best"] = torch.randn(2, 2000)
    weight = saved.pop("w")
    shardkeep.save({"tracker": Tracker(**saved), "weight": weight}, tmp_path)
    rows, live = torch.zeros(2, 2000), torch.zeros(2, 2000)
    tracker = Tracker(all=rows, last=rows[1:], best=live)
    shardkeep.restore(tmp_path, {"tracker": tracker, "weight": live})
    assert_same([vars(tracker), live], [saved, weight])


def test_an_object_gets_fresh_tensors_with_the_saved_shapes_and_dtypes(tmp_path):
    saved = {"large": torch.randn(5000), "grown": torch.arange(7), "new": torch.ones(1)}
    shardkeep.save({"tracker": Tracker(**saved)}, tmp_path)
    large = torch.zeros(5000)
    tracker = Tracker(large=large, grown=torch.zeros(0))
    shardkeep.restore(tmp_path, {"tracker": tracker})
    assert_same(vars(tracker), saved)
    assert not large.any()


@pytest.mark.parametrize(
    "window",
    [lambda d: d[:2048], lambda d: d.numpy()[:2048], lambda d: torch.from_numpy(d.numpy()[:2048])],
)
@pytest.mark.host
def test_an_objects_view_of_memory_outside_the_state_is_not_filled(window, tmp_path):
    dataset = torch.zeros(8192)
    saved, tracker = Tracker(chunk=window(dataset + 1)), Tracker(chunk=window(dataset))
    shardkeep.save({"tracker": saved}, tmp_path)
    shardkeep.restore(tmp_path, {"tracker": tracker})
    assert_same([tracker.chunk, dataset], [saved.chunk, torch.zeros(8192)])


@pytest.mark.host
def test_tensors_on_a_device_that_hides_its_memory_are_refused_by_name(tmp_path):
    script = (
        "import sys, torch, torch._lazy.ts_backend, shardkeep; torch._lazy.ts_backend.init()\n"
        "shardkeep.save({n: torch.full((3,), n, device='lazy') for n in range(3)}, sys.argv[1])"
    )
    result = subprocess.run(
        [sys.executable, "-c", script, tmp_path], capture_output=True, text=True
    )
    assert "UnsupportedStateError: 0 is a tensor on the lazy device" in result.stderr
