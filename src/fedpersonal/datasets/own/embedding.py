"""Someone's photos and texts through a frozen encoder, or as one with an adapter reads them."""

from collections.abc import Callable, Iterable
from functools import cache, partial

import numpy as np
import torch

from fedpersonal.config.own import OwnSettings
from fedpersonal.core.devices import choose_device, using_threads
from fedpersonal.datasets.embeddings import Row, embed, encoder_info
from fedpersonal.datasets.own.codebook import Codebook, Column
from fedpersonal.datasets.own.features import Feature
from fedpersonal.datasets.own.values import Values
from fedpersonal.errors import BadInputError
from fedpersonal.pretrained.encoders import Kind, load_encoder
from fedpersonal.schema import EncoderInfo

QUIET_SECONDS = 3


def with_encoder(book: Codebook, settings: OwnSettings) -> Codebook:
    """The codebook in which images, or a table's free text, are embedded if the settings ask."""
    if not (asked := settings.encoder or settings.base):
        return book
    if settings.encoder and settings.base:
        raise BadInputError("an encoder is either frozen or has an adapter; remove --encoder")
    if settings.base and book.kind == "tokens":
        raise BadInputError("dataset.name: for a language model on your own texts, use `texts`")
    if book.kind == "images":
        encoder = encoder_info(asked, "images")
        if settings.base:
            return book.model_copy(update={"base": encoder})
        return book.model_copy(update={"encoder": encoder, "input_shape": (encoder.width,)})
    if not (texts := [column.name for column in book.columns if column.ngrams]):
        if asked.name == "auto":
            return book
        if book.kind == "tokens":
            raise BadInputError(
                f"a frozen encoder cannot predict next tokens; for a language model, remove any "
                f"--encoder, and give --set model.name={asked.name} --set model.adapter=lora"
            )
        raise BadInputError(
            f"{asked.name} is for images or a table's free text, and the data has neither. If a "
            "column is text, say so, as in --set dataset.types.COLUMN=text"
        )
    encoder, keeps_ngrams = encoder_info(asked, "text"), settings.ngrams or settings.sparse
    columns = [column for column in book.columns if keeps_ngrams or not column.ngrams]
    if settings.base:
        most = load_encoder(*encoder[:3]).max_tokens
        columns += [Column(name=name, tokens=most) for name in texts]
    else:
        columns += [Column(name=name, embedding=encoder.width) for name in texts]
    key = "base" if settings.base else "encoder"
    book = book.model_copy(update={key: encoder, "columns": columns})
    book.input_shape = (sum(own.width for own in book.inputs),)
    return book


def lazily_embedded(
    encoder: EncoderInfo, kind: Kind, rows: Callable[[], Iterable[Row]], count: int
) -> Callable[[], np.ndarray]:
    """All rows are embedded when the first is needed, so checking the data embeds none."""
    threads = torch.get_num_threads()  # the small models that will ask run on one

    @cache
    def vectors() -> np.ndarray:
        from tqdm import tqdm

        shown = tqdm(rows(), f"Embedding {kind}", count, delay=QUIET_SECONDS, mininterval=2)
        with shown, using_threads(threads):
            return embed(encoder, kind, shown, choose_device("auto"))

    return vectors


def embedded_feature(encoder: EncoderInfo, values: Values) -> Feature:
    def rows() -> Iterable[Row]:
        return (Row(text.encode(), partial(str, text)) for text in values.distinct)

    vectors = lazily_embedded(encoder, "text", rows, len(values.distinct))
    return Feature(lambda rows: vectors()[values.codes[rows]], {})


def tokens_feature(base: EncoderInfo, column: Column, values: Values) -> Feature:
    def encode(rows: np.ndarray) -> np.ndarray:
        padded = np.full((len(rows), column.tokens), -1, np.float32)
        if len(rows):
            texts = values.distinct.iloc[values.codes[rows]]
            found = load_encoder(*base[:3]).preprocess(texts)
            tokens = found["input_ids"].where(found["attention_mask"].bool(), -1)
            padded[:, : tokens.shape[1]] = tokens
        return padded

    return Feature(encode, {})
