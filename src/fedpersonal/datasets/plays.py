"""Finding who says what in Project Gutenberg's Complete Works of Shakespeare."""

import re
import string
import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise

# Fixed, not taken from the text: it must not depend on anyone's test rows.
ALPHABET = " !\"&'(),-.:;?" + string.ascii_letters
CLOSING_LINE = "*** END OF"

_NAME = r"(?:\d )?[A-ZÇÉ][A-ZÇÉ’'\-]+(?:(?:,? | and | & )[A-ZÇÉ][A-ZÇÉ’'\-]*)*"
_SPEAKER = re.compile(rf" ?({_NAME})(?:\.\s|\.?\n)")
_HEADING = re.compile(r"\s*(ACT [IV]+|SCENE|Scene [IVX]+|INDUCTION|(PROLOGUE|EPILOGUE|SONG)\.?$)")
_FIRST_SCENE = re.compile(r"\s*(SCENE I\b|Enter |\[_?Enter )")
_BRACKETED = re.compile(r"\[[^\]]*\]|\(_[^)]*\)")
# Directions that stand without brackets: indented by one space, or known by their words.
_DIRECTION = re.compile(
    r" \S|\s*(Enter|Re-enter|Exit|Exeunt|Alarums?|Flourish|Excursions|Sennet|Hautboys)\b"
    r"|[^?!]*[.;,] (then )?([Ee]nter|Re-enter) [A-Za-z]",
    re.DOTALL,
)
_PLAIN = str.maketrans(
    {"’": "'", "‘": "'", "“": '"', "”": '"', "—": "--", "æ": "ae", "Æ": "Ae", "œ": "oe"}
)
_FOREIGN = re.compile(f"[^{re.escape(ALPHABET)}\\s]")


def speeches_by_role(text: str) -> dict[str, str]:
    """All that each `PLAY / SPEAKER` says, in order, in the characters of ALPHABET."""
    roles: dict[str, list[str]] = defaultdict(list)
    for title, work in _works(text.replace("\r\n", "\n").partition(CLOSING_LINE)[0]):
        for speaker, speech in _speeches(work):
            roles[f"{title} / {speaker}"].append(speech)
    return {role: _plain(" ".join(speeches)) for role, speeches in roles.items()}


def _works(text: str) -> Iterator[tuple[str, str]]:
    contents = re.search(r"^ +Contents\n\n((?: +\S.*\n)+)", text, re.MULTILINE)
    if contents is None:
        return
    starts, position = [], contents.end()
    for title in map(str.strip, contents[1].splitlines()):
        if heading := re.compile(rf"^ *{re.escape(title)} *$", re.MULTILINE).search(text, position):
            starts.append((title, heading.end()))
            position = heading.end()
    for (title, start), (next_title, end) in pairwise([*starts, ("", len(text))]):
        work = text[start : end - len(next_title)]
        if re.search(r"^ *ACT I\b", work, re.MULTILINE):  # the poems have no acts
            yield title, work


def _speeches(play: str) -> Iterator[tuple[str, str]]:
    started, speaker = False, None
    for paragraph in re.split(r"\n(?:[ \t]*\n)+", play):
        # The contents and the cast come before the first scene.
        started = started or bool(_FIRST_SCENE.match(paragraph))
        if not started or _HEADING.match(paragraph):
            speaker = None
            continue
        if named := _SPEAKER.match(paragraph + "\n"):
            speaker, paragraph = named[1], paragraph[named.end() :]
        elif _DIRECTION.match(paragraph):
            continue
        # A paragraph without a name is the last speaker's, going on after a direction.
        if speaker:
            yield speaker, _BRACKETED.sub(" ", paragraph)


def _plain(speech: str) -> str:
    letters = unicodedata.normalize("NFKD", speech.translate(_PLAIN))
    return " ".join(_FOREIGN.sub("", letters).split())
