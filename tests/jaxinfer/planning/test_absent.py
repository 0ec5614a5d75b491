"""Compiling for a card that is not here."""

import pickle
import platform

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from compile_cache import Program, environment
from compile_cache.key import stable_form
from compile_cache.module_hash import module_hash
from jaxinfer.errors import OptionError
from jaxinfer.planning import absent
from jaxinfer.planning.cards import find_card, known_cards
from jaxinfer.service import estimate_model, plan_model
from jaxinfer.weights.mesh import per_rank
from pallas_kernels import Target
from tests.support.checkpoints import write_tiny
from tests.support.cuda import absent_card, need_cuda_plugin
from tests.support.kernels import lowers_kernels

CARDS = [name for name, card in known_cards().items() if not card.integrated]


def mesh_on(device):
    return Mesh(np.array([device]), ("x",))


@lowers_kernels
@pytest.mark.parametrize("name", CARDS)
def test_xla_and_mosaic_take_it_for_the_card(name):
    device, target = absent_card(name), known_cards()[name].target
    from jax.experimental.mosaic.gpu import utils  # noqa: TID251

    assert Target.of(device) == target
    with jax.sharding.use_abstract_mesh(mesh_on(device).abstract_mesh):
        assert "sm_{}{}".format(*utils._infer_arch()) == target.architecture


@lowers_kernels
def test_its_keys_hold_nothing_that_the_real_card_would_lack():
    there, real = absent_card("h100"), jax.devices()[0]
    shardings = [NamedSharding(mesh_on(one), PartitionSpec()) for one in (there, real)]
    assert shardings[0].memory_kind != shardings[1].memory_kind
    assert stable_form(shardings[0]) == stable_form(shardings[1])
    assert environment.hardware([there])["platform"] == ("gpu", None, platform.machine())


@lowers_kernels
@pytest.mark.parametrize(("card", "mesh"), [("rtx4090", None), ("h100", "tp=2")])
def test_a_plan_for_it_compiles_for_any_host_of_its_kind(tmp_path, card, mesh):
    need_cuda_plugin()
    model, options = write_tiny(tmp_path, "llama", num_hidden_layers=1), {"mesh": mesh}
    planned = plan_model(model, options, card=card)
    assert planned.origin["card"] == card  # The processes that compile plan from this.
    assert (
        planned.plan.limits.pages * 64 == estimate_model(model, options, device=card)["kv_tokens"]
    )
    program = planned.plan.catalog.all["patch"]
    kinds = [device.device_kind for device in program.devices()]
    assert kinds == [known_cards()[card].device_kind] * (2 if mesh else 1)
    executable, _, needs = pickle.loads(program.serialize(program.compile(program.lower())))
    assert b"\x7fELF" in executable and not needs


@lowers_kernels
def test_an_executable_holds_a_kernels_code_and_not_its_text(capfd):
    from jax.experimental.pallas import mosaic_gpu as plgpu

    def body(x_ref, out_ref):
        out_ref[...] = x_ref[...] + 12345

    def step(x, pool):
        kernel = plgpu.kernel(body, out_type=x, kernel_name="addition")  # noqa: TID251
        return kernel(kernel(x))

    placement = NamedSharding(mesh_on(absent_card("h100")), PartitionSpec())
    x, pool = (
        jax.ShapeDtypeStruct(shape, np.int32, sharding=placement)
        for shape in ((128,), (18, 2**30))  # The second takes 72 GiB.
    )
    fn = per_rank(step, placement.mesh, (x, pool), x)
    program = Program("step", fn, (x, pool), None, ())
    before = module_hash(lowered := program.lower())
    compiled = program.compile(lowered)
    assert compiled.as_text().count('module = ""') == 2
    assert b"\x7fELF" in pickle.loads(program.serialize(compiled))[0]
    assert module_hash(lowered) == before
    assert 'module = ""' not in lowered.as_text()
    assert "exceeds the base limit" not in capfd.readouterr().err


@pytest.mark.parametrize(
    ("card", "reason"),
    [("24GiB", "a card's name, not its size"), ("spark", "on an aarch64"), ("l4", "CUDA plugin")],
)
def test_what_cannot_be_compiled_for_is_refused(monkeypatch, card, reason):
    monkeypatch.setattr(platform, "machine", lambda: "x86_64")
    monkeypatch.setattr(absent, "cuda_versions", None)
    with pytest.raises(OptionError, match=reason):
        absent.absent_devices.__wrapped__(find_card(card))
