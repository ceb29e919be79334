"""Users who sort messages into urgent and not, each by a rule of its own, with a `peft` model."""

import random
from functools import cache
from statistics import fmean

from flwr.app import ArrayRecord, Context
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from fedpersonal.clients import UserData, serve
from fedpersonal.strategies import PersonalizedStrategy

THINGS = ["server", "printer", "invoice", "lift"]
STATES = ["is broken", "has gone missing", "is fine", "arrived today"]
USERS_PER_NODE = 2


@cache  # so that a process loads it once, and not for each message
def network(name: str) -> PeftModel:
    model = AutoModelForSequenceClassification.from_pretrained(name, num_labels=2)
    return get_peft_model(model, LoraConfig(task_type="SEQ_CLS", r=8, lora_alpha=16))


def load_users(context: Context) -> dict[str, UserData]:
    tokenizer = AutoTokenizer.from_pretrained(context.run_config["model"])

    def messages(user: int, count: int) -> dict:
        """Bad news is urgent, unless it is about the one thing that this user does not mind."""
        draw = random.Random(f"{user} {count}")
        pairs = [(draw.randrange(4), draw.randrange(4)) for _ in range(count)]
        texts = [f"the {THINGS[thing]} {STATES[state]}" for thing, state in pairs]
        labels = [int(state < 2 and thing != user % 4) for thing, state in pairs]
        inputs = tokenizer(texts, padding="max_length", max_length=8, truncation=True)
        return {**inputs, "labels": labels}

    first = USERS_PER_NODE * int(context.node_config["partition-id"])
    return {
        f"desk {user}": UserData(messages(user, 64), messages(user, 24), messages(user, 32))
        for user in range(first, first + USERS_PER_NODE)
    }


client = ClientApp()
serve(client, lambda context: network(str(context.run_config["model"])), load_users)

server = ServerApp()


@server.main()
def main(grid: Grid, context: Context) -> None:
    model = network(str(context.run_config["model"]))
    # The adapter and the head. The whole `state_dict` would do too, and no more would be sent.
    initial = ArrayRecord({n: w.detach() for n, w in model.named_parameters() if w.requires_grad})
    strategy = PersonalizedStrategy({"name": "lora", "patience": 2})
    result = strategy.start(grid, initial, num_rounds=int(context.run_config["rounds"]))
    scores = strategy.personalize(grid, result.arrays)
    print(f"Mean test accuracy: {fmean(scores.values()):.3f}")
