"""A fit among sites with secure sums."""

import pytest
import torch
from sites.test_interruptions import SUMS
from sites.together import NETWORK, Together, tables

from fedpersonal import protocol
from fedpersonal.errors import BadInputError
from fedpersonal.privacy.settings import PrivacySettings
from fedpersonal.secure_sums import wire
from fedpersonal.storage import load_tensors

SECURE = "privacy.secure_sums=true"


def weights(folder):
    """A frozen file is named by its bytes."""
    files = (folder / "models" / "selected").glob("*.safetensors")
    files = sorted(files, key=lambda file: (file.name.startswith("frozen"), file.name))
    return {
        (at, n): t for at, file in enumerate(files) for n, t in load_tensors(file, "")[0].items()
    }


@pytest.mark.parametrize(
    "settings", [SUMS, pytest.param([*NETWORK, "methods=[]"], marks=pytest.mark.exhaustive)]
)
def test_sites_get_the_plain_models_though_one_restarts_at_each_step(settings, tmp_path):
    files, seen = tables(tmp_path), set()
    plain = Together(tmp_path / "plain", files, settings).run()
    secure = Together(tmp_path / "secure", files, [*settings, SECURE])

    def restart(name, message):
        """The reply is lost too."""
        if name != "north" or not protocol.holds(message.content, wire.SumRequest):
            return False
        step = protocol.read_body(message.content, wire.SumRequest).step.step
        if step not in seen:
            secure.start(name)
        return step not in seen and not seen.add(step)

    secure.after = restart
    secure.run()
    assert len(seen) == 3
    for site in files:
        found, expected = (weights(each.folder / site) for each in (secure, plain))
        assert found
        # The server's Adam turns rounding into steps where a change is all but zero.
        torch.testing.assert_close(found, expected, rtol=0, atol=1e-3 if settings is SUMS else 3e-3)
    replies = [own for own in secure.replies if protocol.holds(own, protocol.Reply)]
    assert replies and not any(map(protocol.read_tensors, replies))
    for content in replies:
        results = protocol.read_body(content, protocol.Reply).results
        assert not any(any(own.scores.values()) or (own.weight or 0) > 1 for own in results)
    assert "masked" in " ".join(secure.sites["north"]._data.notice().split())


def test_a_site_that_was_promised_secure_sums_sends_no_other(tmp_path):
    together = Together(tmp_path, tables(tmp_path), [*SUMS, SECURE])

    def without(name, message):
        if protocol.holds(message.content, protocol.Request):
            request = protocol.read_body(message.content, protocol.Request)
            plain = request.model_copy(update={"privacy": PrivacySettings()})
            message.content = protocol.write(plain, message.content["arrays"])

    together.before = without
    with pytest.raises(BadInputError, match="other settings of secure sums"):
        together.run()
