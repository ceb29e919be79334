import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.datasets import load_digits

from fedpersonal.config.experiment import parse_dataset
from fedpersonal.datasets import digits
from fedpersonal.datasets.images import ImageDataset, ImageSet
from fedpersonal.datasets.loader import load_dataset
from fedpersonal.datasets.partitions import spread_evenly
from fedpersonal.datasets.streams import split_mix
from fedpersonal.errors import BadInputError
from fedpersonal.schema import Role

SMALL = {"training_users": 20, "validation_users": 10, "unseen_users": 10}


def population(seed=0, **settings):
    return load_dataset(parse_dataset({"name": "digits", **SMALL, **settings}), seed)


def all_rows(people, index):
    someone = people.load(index)
    parts = someone.train.all, someone.held_out
    return torch.cat([part.inputs for part in parts]), torch.cat([part.targets for part in parts])


def originals(people, index):
    train, _, held_out = people.rows(index)
    rows, images = np.concatenate([train, held_out]), digits.read()
    pixels = (torch.from_numpy(images.pixels[rows]) / 16 - 0.5) * 4
    return pixels, torch.from_numpy(images.labels[rows]).long()


@given(
    seed=st.integers(0, 999),
    max_classes=st.integers(2, 10),
    rows=st.integers(20, 60),
    support=st.floats(0.01, 0.99),
)
def test_sc_non_iid_follows_its_definition(seed, max_classes, rows, support):
    people = population(seed, max_classes=max_classes, examples_per_user=rows, support=support)
    labels = digits.read().labels
    for index, info in enumerate(people.users):
        train, size, held_out = people.rows(index)
        own = train if info.role is Role.TRAINING else np.concatenate([train, held_out])
        classes, counts = np.unique(labels[own], return_counts=True)
        assert len(set(own)) == len(own) == rows
        assert 2 <= len(classes) <= max_classes
        assert counts.max() - counts.min() <= 1
        assert set(labels[train[:size]]) == set(classes)
        assert size == min(max(round(support * rows), len(classes)), rows - 1)
        if info.role is Role.TRAINING:
            assert len(set(held_out)) == 25
            assert set(labels[held_out]) == set(classes)


@pytest.mark.parametrize("partition", ["sc-non-iid", "iid", "dirichlet"])
def test_no_image_crosses_from_one_role_to_another(partition):
    used = {"train": set(), "validation": set(), "test": set()}
    for seed in (0, 1):
        people = population(seed, partition=partition, training_users=200)
        used["train"], used["validation"] = set(), set()
        for index, info in enumerate(people.users):
            train, _, held_out = people.rows(index)
            pools = {Role.TRAINING: "train", Role.VALIDATION: "validation", Role.UNSEEN: "test"}
            used[pools[info.role]] |= set(train)
            used["validation" if info.role is Role.VALIDATION else "test"] |= set(held_out)
        assert len(set.union(*used.values())) == sum(map(len, used.values()))


@pytest.mark.parametrize(("zeta", "exclusive"), [(0, 40), (0.2, 32), (0.5, 20), (1, 0)])
def test_zeta_is_the_share_of_users_left_as_they_are(zeta, exclusive):
    people, changed = population(zeta=zeta), 0
    for index in range(40):
        (pixels, labels), (true_pixels, true_labels) = (
            all_rows(people, index),
            originals(people, index),
        )
        if torch.equal(pixels, true_pixels):
            assert torch.equal(labels, true_labels)
            continue
        changed += 1
        pairs = set(zip(true_labels.tolist(), labels.tolist(), strict=True))
        assert sorted(new for _, new in pairs) == list(range(len(true_labels.unique())))
    assert changed == exclusive


def test_relabelling_can_permute_all_labels_and_leave_the_images():
    people = population(zeta=0, relabel="permute", augment=False)
    highest = 0
    for index in range(40):
        (pixels, labels), (true_pixels, true_labels) = (
            all_rows(people, index),
            originals(people, index),
        )
        assert torch.equal(pixels, true_pixels)
        pairs = set(zip(true_labels.tolist(), labels.tolist(), strict=True))
        assert len(pairs) == len(labels.unique()) == len(true_labels.unique())
        highest = max(highest, int(labels.max()))
    assert highest == 9


def test_a_user_is_the_same_whenever_it_is_loaded():
    assert all(map(torch.equal, all_rows(population(), 7), all_rows(population(), 7)))
    assert not torch.equal(all_rows(population(), 7)[0], all_rows(population(seed=1), 7)[0])


def many_classes(**settings):
    labels = np.arange(60_000) % 100
    pixels, is_test = np.zeros((60_000, 1, 1, 1), np.uint8), np.arange(60_000) >= 50_000
    images = ImageSet(pixels, labels, is_test, 100, 255, True, 0.1, "")
    return ImageDataset(images, parse_dataset({"name": "cifar100", **settings}), 0), labels


def test_dirichlet_needs_no_retries_and_concentrates_as_its_closed_form_says():
    people, labels = many_classes(partition="dirichlet", concentration=0.1)
    shares = np.array([np.bincount(labels[people.rows(at)[0]], minlength=100) for at in range(500)])
    assert set(shares.sum(1)) == {100}
    # Two draws share their class with probability (alpha + 1) / (classes * alpha + 1).
    assert (shares * (shares - 1)).sum(1).mean() / (100 * 99) == pytest.approx(1.1 / 11, rel=0.06)


def test_users_share_no_image_while_the_pool_lasts():
    people, _ = many_classes(partition="iid", training_users=300)
    assert len({row for at in range(300) for row in people.rows(at)[0]}) == 30_000


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"examples_per_user": 400}, r"dataset.examples_per_user: .* needs \d+ images .* lower it"),
        ({"seen_test_examples": 400}, "dataset.seen_test_examples"),
        ({"max_classes": 11}, "only 10 classes"),
    ],
)
def test_more_than_the_data_holds_gets_advice(settings, message):
    with pytest.raises(BadInputError, match=message):
        population(**settings)


@given(weights=st.lists(st.integers(0, 50), min_size=1).filter(any), rows=st.integers(1, 200))
def test_spreading_keeps_the_total_and_stays_within_one(weights, rows):
    shares = np.array([weights]) / sum(weights)
    counts = spread_evenly(shares, rows, np.random.default_rng(0))
    assert counts.sum() == rows
    assert np.abs(counts - shares * rows).max() < 1 + 1e-9
    assert not counts[shares == 0].any()


def test_a_training_users_validation_rows_come_out_of_its_train_rows():
    whole, cut = population().load(0), population(validation_share=0.25).load(0)
    assert (whole.validation, len(cut.train.all), len(cut.validation)) == (None, 30, 10)
    assert torch.equal(
        torch.cat([cut.train.all.inputs, cut.validation.inputs]), whole.train.all.inputs
    )
    assert torch.equal(cut.held_out.inputs, whole.held_out.inputs)


@pytest.mark.parametrize("partition", ["sc-non-iid", "iid", "dirichlet"])
def test_lazy_users_are_like_the_others_and_leave_those_as_they_are(partition):
    settings = {"partition": partition, "training_users": 300, "validation_share": 0.1}
    lazy, listed = population(lazy=True, **settings), population(**settings)
    assert list(lazy.users) == listed.users
    for index in range(300, 320):
        assert all(map(torch.equal, all_rows(lazy, index), all_rows(listed, index)))
    images, classes, relabelled = digits.read(), [], []
    for people in (lazy, listed):
        train, supports, held_out = zip(*map(people.rows, range(300)), strict=True)
        assert (
            not images.is_test[np.array(train)].any() and images.is_test[np.array(held_out)].all()
        )
        assert {len(set(rows)) for rows in train} == {36}
        assert {len(set(rows)) for rows in held_out} == {25}
        for rows, support in zip(train, supports, strict=True):
            labels = images.labels[rows]
            assert len(set(labels[:support])) == min(len(set(labels)), support)
        classes.append(np.mean([len(set(images.labels[rows])) for rows in train]))
        own = ((all_rows(people, at)[1], originals(people, at)[1]) for at in range(300))
        relabelled.append(np.mean([not torch.equal(*labels) for labels in own]))
    assert classes[0] == pytest.approx(classes[1], abs=0.3)
    assert relabelled[0] == pytest.approx(relabelled[1], abs=0.08)


def test_a_lazy_user_depends_on_its_number_alone_and_tests_follow_its_classes():
    few = population(lazy=True, partition="dirichlet")
    many = population(lazy=True, partition="dirichlet", training_users=10**12)
    assert many.users[10**12 - 1].id == "training-0999999999999"
    assert all(map(torch.equal, all_rows(few, 7), all_rows(many, 7)))
    assert not torch.equal(all_rows(many, 7)[0], all_rows(many, 8)[0])
    alone = {index: many.load(index) for index in range(10**11, 10**11 + 50)}
    many.prefetch(alone)
    for index, user in alone.items():
        assert torch.equal(user.train.all.inputs, many.load(index).train.all.inputs)
        train, tests = (
            rows.targets.bincount(minlength=10) for rows in (user.train.all, user.held_out)
        )
        assert (tests - train * 25 / 40).abs().max() < 1


def test_lazy_users_who_could_never_be_drawn_are_refused_at_once():
    with pytest.raises(BadInputError, match="more images of a class than its pool has"):
        population(lazy=True, examples_per_user=999, validation_users=0, unseen_users=0)


def test_the_digits_are_those_of_scikit_learn():
    ours, theirs = digits.read(), load_digits()
    assert np.array_equal(ours.pixels[:, 0], theirs.images)
    assert np.array_equal(ours.labels, theirs.target)


def test_split_mix_gives_the_published_numbers():
    first = [6457827717110365317, 3203168211198807973, 9817491932198370423]
    assert split_mix(1234567, np.arange(3)).tolist() == first


def test_a_lazy_user_who_would_get_an_image_twice_is_drawn_again():
    settings = {"validation_users": 0, "unseen_users": 0, "examples_per_user": 200}
    people = population(lazy=True, **settings)  # two classes have fewer than 200 images
    people.prefetch(range(20))
    assert {len(set(people.rows(index)[0])) for index in range(20)} == {200}
