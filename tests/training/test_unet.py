"""Training runs, resumes, and defines the network that inference runs."""

import numpy as np
import pytest
from scipy import ndimage

from segment.segmentation.unet import run_unet

torch = pytest.importorskip("torch", reason="PyTorch is in the `training` extra.")

from training.unet import train  # noqa: E402
from training.unet.materials import M  # noqa: E402
from training.unet.model import UNet, split_into_cells  # noqa: E402
from training.unet.phantom import PhantomFactory  # noqa: E402
from training.unet.sampler import Sampler  # noqa: E402
from training.unet.surfaces import compute_surfaces  # noqa: E402
from training.unet.synthesis import synthesise_example  # noqa: E402


@pytest.fixture(scope="module")
def surfaces():
    """Concentric shells with a ventricle, a putamen and a cerebellum, 48 mm across."""
    x, y, z = np.indices((48, 48, 48)) - 23.5
    radius = np.sqrt(x**2 + y**2 + z**2)
    shells = [
        M.LATERAL_VENTRICLE,
        M.PUTAMEN,
        M.CEREBRAL_WHITE_MATTER,
        M.CEREBRAL_CORTEX,
        M.OUTER_CSF,
        M.BONE,
    ]
    materials = np.array(shells, np.uint8)[np.digitize(radius, [4, 6, 11, 14, 17])]
    materials[(materials == M.CEREBRAL_CORTEX) & (z < -10)] = M.CEREBELLUM_CORTEX
    atlas_to_index = np.eye(4)
    atlas_to_index[:3, 3] = 23.5, 41.5, 15.5
    return compute_surfaces(materials, np.sign(x).astype(np.int8), atlas_to_index)


@pytest.fixture
def centred(monkeypatch):
    monkeypatch.setattr("training.unet.phantom.HEAD_EXTENT_MM", np.full(3, 32))


def test_the_targets_of_an_example_fill_its_mask(surfaces, centred):
    sampler = Sampler((32, 32, 32), "cpu")
    for seed in range(4):
        sampler.set_seed(seed)
        phantom = PhantomFactory([surfaces], sampler).draw_phantom()
        example = synthesise_example(phantom, sampler)
        assert float(example.fractions.sum() / phantom.fractions.sum()) == pytest.approx(
            1, rel=0.05
        )
        assert float(example.relative.sum() / example.mask.sum()) == pytest.approx(1, abs=0.05)


def test_resumed_training_equals_uninterrupted_training(surfaces, centred, monkeypatch, tmp_path):
    monkeypatch.setattr(train, "load_surfaces", lambda _: [surfaces])
    monkeypatch.setattr(train, "PAIR_COUNT", 1)
    monkeypatch.setattr(train, "SCANS_PER_PHANTOM", 2)
    expected = train.train_unet(tmp_path, tmp_path / "whole.pt", 4, patch_mm=32).state_dict()
    halfway = train.train_unet(tmp_path, tmp_path / "parts.pt", 4, patch_mm=32, timeout_s=0)
    assert not torch.equal(halfway.stem.weight, expected["stem.weight"])
    train.train_unet(tmp_path, tmp_path / "parts.pt", 4, patch_mm=32)
    train.export_weights(tmp_path / "parts.pt", tmp_path / "unet.npz")
    with np.load(tmp_path / "unet.npz") as actual:
        for name, weight in expected.items():
            assert np.array_equal(actual[name], weight.half().numpy())


def test_inference_in_numpy_equals_pytorch():
    rng = np.random.default_rng(0)
    mask = (ndimage.gaussian_filter(rng.normal(size=(32, 48, 32)), 4) > 0).astype(np.float32)
    image = mask * rng.uniform(0.2, 2, mask.shape).astype(np.float32)
    torch.manual_seed(0)
    model = UNet()
    weights = {name: value.numpy() for name, value in model.state_dict().items()}
    grid, prediction = run_unet(image, mask, np.eye(4), weights)
    cells = [split_into_cells(torch.tensor(data)[None, ..., None]) for data in (image, mask)]
    positions = torch.tensor(4 * np.indices((8, 12, 8)) + 1.5).float().permute(1, 2, 3, 0)
    with torch.no_grad():
        *_, contrast = model(*cells, positions[None], torch.zeros(1, 3))
        tissues, structures, _ = model(*cells, positions[None], contrast)
    is_active = grid.is_active[:, 0] > 0
    index = tuple(grid.indices[:, is_active])
    expected = tissues[0].softmax(-2).numpy()[index].transpose(1, 2, 0)
    assert prediction.fractions[..., is_active] == pytest.approx(expected, abs=1e-4)
    expected = structures[0, ..., :5].softmax(-1).numpy()[index].T
    assert prediction.structure_shares[:5, is_active] == pytest.approx(expected, abs=1e-4)
