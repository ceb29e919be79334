import pytest
import torch
from helpers import manifest, run, saved_tensors, user_rows
from PIL import Image

from fedpersonal import load_model
from fedpersonal.config.experiment import Experiment
from fedpersonal.datasets import InMemoryDataset, UserData
from fedpersonal.datasets.embedded import as_model_reads
from fedpersonal.datasets.embeddings import cache_file
from fedpersonal.datasets.loader import load_dataset
from fedpersonal.errors import BadInputError
from fedpersonal.pretrained.encoders import load_encoder
from fedpersonal.pretrained.hub import locate

pytestmark = pytest.mark.usefixtures("made_up_flops")


def job_of(model, dataset="digits"):
    return Experiment.parse({"dataset": dataset, "model": model, "methods": "local"}).trials[0].job


def test_every_kind_of_method_runs_on_embeddings_that_are_made_once(images, tmp_path, embedded):
    settings = [
        f"model={{name: '{images}', image_size: 8}}",
        "dataset={name: digits, zeta: 1, training_users: 4, validation_users: 1, unseen_users: 1,"
        " examples_per_user: 12, seen_test_examples: 2, validation_share: 0.2}",
        "methods=[afml, fedper, {name: mixed, steps: 2},"
        " {name: pl-cos, warm_steps: 2, joint_steps: 2, closing_steps: 2}]",
        "rounds=2",
        "save_personal_models=unseen",
    ]
    first = run(tmp_path / "first", *settings)
    assert 40 < len(embedded) == len(set(embedded)) + 1  # loading tries one image twice
    assert manifest(first)["cells"][0]["encoder"] == [images, locate(images).revision, 8, 16]
    head = load_model(first, "unseen-000", method="afml")
    assert sum(weight.numel() for weight in head.parameters()) == 16 * 16 + 2 * 16 + 17 * 10
    assert not [name for name in saved_tensors(first) if "attention" in name]
    embedded.clear()
    assert user_rows(run(tmp_path / "second", *settings)) == user_rows(first)
    assert embedded == []


def test_a_built_in_sets_pixels_reach_the_encoder_as_they_were(images):
    job = job_of(images, {"name": "digits", "zeta": 1})
    digits = load_dataset(job.dataset, 0)
    user, plain = as_model_reads(digits, job).load(3), digits.load(3)
    for ours, theirs in ((user.train.query, plain.train.query), (user.held_out, plain.held_out)):
        grey = ((theirs.inputs[:, 0] + 2) * 255 / 4).round().byte().numpy()
        wanted = load_encoder(images).embed([Image.fromarray(own).convert("RGB") for own in grey])
        torch.testing.assert_close(ours.inputs, wanted)
        assert torch.equal(ours.targets, theirs.targets)


def test_the_cache_tells_image_sizes_apart_and_names_itself_when_damaged(images):
    jobs = [job_of({"name": images, "image_size": size}) for size in (8, 16)]
    digits = load_dataset(jobs[0].dataset, 0)
    small, large = (as_model_reads(digits, job).load(0).held_out.inputs for job in jobs)
    assert (small - large).abs().max() > 0.1
    cache_file(locate(images).revision, 8).write_bytes(b"not a database" * 100)
    with pytest.raises(BadInputError, match=r"\.sqlite cannot be used.*delete it"):
        as_model_reads(digits, jobs[0])


def test_someones_own_pixels_are_bytes_or_shares(images):
    def loaded(pixels):
        users = {"a": UserData((pixels, torch.tensor([0, 1])))}
        dataset = InMemoryDataset(users, "classification", 2)
        return as_model_reads(dataset, job_of(images, "mine:load")).load(0).train.all.inputs

    pixels = torch.randint(256, (2, 3, 9, 7), generator=torch.Generator().manual_seed(0))
    assert torch.equal(loaded(pixels.byte()), loaded(pixels / 255))
    with pytest.raises(BadInputError, match="as uint8 or from 0 to 1"):
        loaded(pixels / 128 - 1)


def test_an_encoder_that_cannot_read_the_data_is_refused_before_a_folder_is_made(
    images, texts, tmp_path
):
    with pytest.raises(BadInputError, match="reads text, and the data has images"):
        run(tmp_path / "run", f"model={texts}")
    with pytest.raises(BadInputError, match="the rows of sinusoid are neither"):
        run(tmp_path / "run", f"model={images}", "dataset={name: sinusoid}")
    assert not (tmp_path / "run").exists()
