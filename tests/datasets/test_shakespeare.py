import pytest
import torch

from fedpersonal.config.experiment import parse_dataset
from fedpersonal.datasets import shakespeare
from fedpersonal.datasets.files import data_folder as real_data_folder
from fedpersonal.datasets.loader import load_dataset
from fedpersonal.datasets.plays import ALPHABET, speeches_by_role
from fedpersonal.errors import BadInputError
from fedpersonal.schema import Role

BOOK = """\
The title page

                    Contents

    SOME POEMS
    THE FIRST PLAY
    THE SECOND PLAY


SOME POEMS

THE ARGUMENT.
Not speech.

THE FIRST PLAY

Contents

ACT I
Scene I. A room.

Dramatis Personæ

THE DUKE.
ANNA, his daughter.

ACT I

SCENE I. A room.

 Enter Anna and the Duke, in
 black.

ANNA.
Good day, sir—’tis a “fine” one.
[_Aside._] Or is it?

THE DUKE.
It is, ALENÇON says.

 [_Exit Anna._]

Now I am alone.

Flourish. Enter a Page.

1 PAGE. Enter the hall, sir.

SCENE II. A field.

A tree stands here.

ANNA and THE DUKE.
Farewell!

THE SECOND PLAY

ACT I

SCENE I. The sea.

ANNA
Another _Anna_.

*** END OF THE BOOK ***

Not speech either.
"""


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_only_speech_is_kept(line_end):
    assert speeches_by_role(BOOK.replace("\n", line_end)) == {
        "THE FIRST PLAY / ANNA": 'Good day, sir--\'tis a "fine" one. Or is it?',
        "THE FIRST PLAY / THE DUKE": "It is, ALENCON says. Now I am alone.",
        "THE FIRST PLAY / 1 PAGE": "Enter the hall, sir.",
        "THE FIRST PLAY / ANNA and THE DUKE": "Farewell!",
        "THE SECOND PLAY / ANNA": "Another Anna.",
    }


@pytest.fixture
def book(publisher, data_folder, monkeypatch):
    folder, address = publisher
    (folder / "pg100.txt").write_text(BOOK, "utf-8-sig")
    monkeypatch.setattr(shakespeare, "URL", f"{address}/pg100.txt")
    return data_folder / "shakespeare" / "pg100.txt"


def population(**settings):
    shakespeare.read.cache_clear()
    users = {"training_users": 1, "validation_users": 1, "unseen_users": 1, "window": 3}
    return load_dataset(parse_dataset({"name": "shakespeare", **users, **settings}), 0)


def windows(someone):
    parts = someone.train.support, someone.train.query, someone.held_out
    return torch.cat([part.inputs for part in parts]), torch.cat([part.targets for part in parts])


def test_windows_follow_each_other_and_never_overlap(book):
    people = population(partition="natural", support=0.4)
    assert book.exists()
    for index, info in enumerate(people.users):
        someone = people.load(index)
        inputs, targets = windows(someone)
        assert torch.equal(inputs[:, 1:], targets[:, :-1])
        text = "".join(
            ALPHABET[token] for token in torch.cat([inputs, targets[:, -1:]], 1).flatten()
        )
        whole = speeches_by_role(BOOK)[info.id]
        assert text == whole[: len(whole) // 4 * 4]
        own = len(someone.train.all) if info.role is Role.TRAINING else len(inputs)
        assert len(someone.train.support) == round(0.4 * own)


def test_an_exclusive_role_permutes_its_outputs_alone(book):
    inputs, targets = windows(population(zeta=1).load(0))
    same_inputs, permuted = windows(population(zeta=0).load(0))
    assert torch.equal(inputs, same_inputs)
    assert not torch.equal(targets, permuted)
    pairs = set(zip(targets.flatten().tolist(), permuted.flatten().tolist(), strict=True))
    assert len(pairs) == len(targets.unique()) == len(permuted.unique())


def test_roles_can_be_cut_short(book):
    assert len(windows(population(max_characters=13).load(0))[0]) == 3


def test_too_few_roles_get_advice(book):
    with pytest.raises(BadInputError, match="3 users need 30 characters each, and 2 roles"):
        population(window=9)


@pytest.mark.parametrize(
    ("content", "symptom"),
    [(BOOK[:400].encode(), "cut short"), (b"\xff\xfe\x00", "UTF-8"), (b"*** END OF", "no plays")],
)
def test_damage_is_named(book, content, symptom):
    book.parent.mkdir(parents=True)
    book.write_bytes(content)
    with pytest.raises(BadInputError, match=f"pg100.txt is damaged: .*{symptom}"):
        population()


@pytest.mark.skipif(
    not (real_data_folder() / "shakespeare/pg100.txt").exists(),
    reason="Shakespeare is not in the data folder",
)
def test_the_real_text():
    people = load_dataset(parse_dataset("shakespeare"), 0)
    speeches, _ = shakespeare.read(real_data_folder() / "shakespeare/pg100.txt")
    assert len(people.users) == 528 + 52 + 52
    assert len({role.split(" / ")[0] for role in speeches}) == 38
    assert min(len(speeches[info.id]) for info in people.users) >= 1000
    assert not any(word in text for text in speeches.values() for word in ("Exeunt", "SCENE"))
