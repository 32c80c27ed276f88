import pytest
import torch

import gpurun
from gpurun_builtin.backends.cuda.backend import CudaBackend
from gpurun_builtin.backends.cuda.facts import gather

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
]
BACKEND = CudaBackend()


@pytest.fixture
def device():
    device = [device for device in BACKEND.devices() if device.available][-1]
    with BACKEND.activate(device, gpurun.Activation()):
        yield device


def test_the_device_is_current_and_doctor_agrees(device):
    assert device.id == f"cuda:{torch.cuda.current_device()}"
    assert any(f.status == "ok" and device.id in f.detail for f in BACKEND.diagnose())


def test_the_driver_and_torch_spell_a_uuid_alike(device):
    if "MIG" in device.name or torch.version.hip:
        pytest.skip("the driver does not list this device as a card")
    facts = gather()
    assert {gpu.uuid for gpu in facts.torch.gpus} <= {card.uuid for card in facts.driver.cards}


def test_a_replay_reads_new_inputs_and_capture_runs_nothing(device):
    step, total = torch.ones(4, device=device.id), torch.zeros(4, device=device.id)

    def add():
        total.add_(step * 2)

    BACKEND.rehearse(add)
    replay = BACKEND.capture(add)
    assert total.tolist() == [2] * 4
    step.fill_(5)
    replay()
    replay()
    assert total.tolist() == [22] * 4


def test_rehearse_refuses_a_host_read_and_cleans_up(device):
    value, stream = torch.ones(1, device=device.id), torch.cuda.current_stream()
    with pytest.raises(RuntimeError, match="synchroniz"):
        BACKEND.rehearse(value.item)
    assert torch.cuda.get_sync_debug_mode() == 0
    assert torch.cuda.current_stream() == stream
    assert value.item() == 1


def test_the_generator_is_seeded_saved_and_restored(device):
    BACKEND.seed(device, 7)
    first = torch.rand(8, device=device.id)
    state = BACKEND.generator_state(device)
    assert state.device.type == "cpu"
    second = torch.rand(8, device=device.id)
    BACKEND.seed(device, 7)
    assert torch.equal(torch.rand(8, device=device.id), first)
    BACKEND.seed(device, 8)
    BACKEND.set_generator_state(device, state)
    assert torch.equal(torch.rand(8, device=device.id), second)


def test_the_peak_is_not_the_current_memory_and_each_activation_resets_it(device):
    size = 64 * 2**20
    torch.ones(size, dtype=torch.uint8, device=device.id)
    memory = BACKEND.memory(device)
    assert memory.peak_bytes - memory.allocated_bytes >= size
    assert memory.free_bytes >= size
    with BACKEND.activate(device, gpurun.Activation()):
        assert BACKEND.memory(device).peak_bytes < memory.peak_bytes


def test_synchronize_waits_for_queued_work(device):
    square, done = torch.ones(4096, 4096, device=device.id), torch.cuda.Event()
    for _ in range(20):
        square @ square
    done.record()
    BACKEND.synchronize(device)
    assert done.query()


def test_bf16_needs_native_support(device):
    activation = BACKEND.activate(device, gpurun.Activation(precision="bf16"))
    if torch.cuda.get_device_capability() >= (8, 0):
        with activation:
            pass
    else:
        with pytest.raises(gpurun.InputError, match="bf16"), activation:
            pass


@pytest.mark.parametrize("failure", ["python", "host read"])
def test_eager_work_goes_on_after_a_failed_capture(device, failure):
    stream = torch.cuda.current_stream()

    def step():
        noise = torch.rand(1, device=device.id)
        raise RuntimeError(noise.item() if failure == "host read" else "no")

    with pytest.raises(RuntimeError) as caught:
        BACKEND.capture(step)
    assert "previous error" not in str(caught.value)
    assert torch.cuda.current_stream() == stream
    assert not torch.cuda.is_current_stream_capturing()
    assert 0 <= torch.rand(1, device=device.id).item() < 1
