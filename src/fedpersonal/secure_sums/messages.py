"""What passes in the four steps of one sum. A node is known by its place in `Share.keys`."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

from fedpersonal.secure_sums.keys import KEY_BYTES, SEALED_BYTES, SEED_BYTES

# The sum of one node is its own part.
MIN_THRESHOLD = 2
# The secret sharing of one sum takes time in proportion to the cube of the number of nodes.
MAX_NODES = 100

Key = Annotated[bytes, Field(min_length=KEY_BYTES, max_length=KEY_BYTES)]
Sealed = Annotated[bytes, Field(min_length=SEALED_BYTES, max_length=SEALED_BYTES)]
SeedShare = Annotated[bytes, Field(min_length=SEED_BYTES, max_length=SEED_BYTES)]


class Model(BaseModel):
    model_config = ConfigDict(
        extra="forbid", allow_inf_nan=False, ser_json_bytes="hex", val_json_bytes="hex"
    )


class PublicKeys(Model):
    """Step 1: a node's keys, which are new for each sum."""

    for_shares: Key
    for_masks: Key


class Share(Model):
    """Step 2: each node shares its two seeds, so that `threshold` nodes can restore either."""

    step: Literal["share"] = "share"
    keys: Annotated[list[PublicKeys], Field(max_length=MAX_NODES)]
    threshold: Annotated[int, Field(ge=MIN_THRESHOLD)]


class Mask(Model):
    """Step 3: a node gets its shares, by sender, and sends its vector with a mask for each."""

    step: Literal["mask"] = "mask"
    sealed: dict[int, Sealed]


class Unmask(Model):
    """Step 4: a node reveals shares of the `survivors`' own masks, and of the others' keys."""

    step: Literal["unmask"] = "unmask"
    survivors: list[int]


Step = Annotated[Share | Mask | Unmask, Field(discriminator="step")]


class Answer(Model):
    """`sealed` is by receiver, and `revealed` by the owner of the seed."""

    sealed: dict[int, Sealed] = {}
    revealed: dict[int, SeedShare] = {}
