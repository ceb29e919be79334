import torch

from fedpersonal.core.examples import Examples
from fedpersonal.models.ngram import NGramModel
from fedpersonal.schema import Schema, Task


def test_ngram_against_a_hand_count():
    # 0 is followed by 1 twice and by 2 once; 1 is followed by 0 once.
    model = NGramModel(Schema(Task.NEXT_TOKEN, (2,), 3), order=2, smoothing=1)
    model.count(Examples(torch.tensor([[0, 1], [0, 0]]), torch.tensor([[1, 0], [1, 2]])))
    unigram = (torch.tensor([1, 2, 1]) + 3 / 3) / (4 + 3)
    after_0 = (torch.tensor([0, 2, 1]) + 2 * unigram) / (3 + 2)
    after_1 = (torch.tensor([1, 0, 0]) + unigram) / (1 + 1)
    found = model(torch.tensor([[0, 1, 2]])).exp()
    torch.testing.assert_close(found[0], torch.stack([after_0, after_1, unigram]))


def test_ngram_counts_add_with_their_weights_and_keep_contexts_apart():
    model = NGramModel(Schema(Task.LAST_TOKEN, (2,), 3), order=3, smoothing=1e-6)
    model.count(Examples(torch.tensor([[0, 1], [1, 0]]), torch.tensor([2, 0])))
    model.count(Examples(torch.tensor([[0, 1]]), torch.tensor([1])), weight=3)
    found = model(torch.tensor([[0, 1], [1, 0]])).exp()
    torch.testing.assert_close(found, torch.tensor([[0, 0.75, 0.25], [1, 0, 0]]))


def test_a_cache_adds_the_window_to_the_counts_but_never_the_unknown_token():
    model = NGramModel(Schema(Task.LAST_TOKEN, (4,), 3), order=2, smoothing=1, cache_weight=6)
    model.count(Examples(torch.tensor([[0, 0, 0, 1]]), torch.tensor([1])))
    alone = torch.tensor([0, 1 + 6 + 6 / 3**0.5, 6 / 2**0.5]) + 1 / 3
    after_one = torch.tensor([0, 1, 6 / 2**0.5]) + alone / alone.sum()
    found = model(torch.tensor([[0, 1, 2, 1]]))[0].exp()
    torch.testing.assert_close(found, after_one / after_one.sum())
