"""Methods in which each user borrows the samples that its selector scores well."""

from collections import Counter
from collections.abc import Sequence
from functools import partial

import torch

from fedpersonal import errands
from fedpersonal.config.personal import BorrowingSettings
from fedpersonal.core.learner import Tensors, under_prefix
from fedpersonal.core.picking import area_under_curve, pick
from fedpersonal.core.seeding import derive_seed
from fedpersonal.errands import Errand
from fedpersonal.schema import Role
from fedpersonal.strategies.courier import TENSOR_BYTES, Done, Task, packed_bytes
from fedpersonal.strategies.enclosures import check_scores, check_selector
from fedpersonal.strategies.personal import PersonalStrategy
from fedpersonal.strategies.roster import sample_cohort

SCORE_BYTES = 8


class Borrowing(PersonalStrategy[BorrowingSettings]):
    """The server sees selectors and scores, and of the samples only those that it picks."""

    def gather(self, users: Sequence[str]) -> None:
        described = {
            user: tensors
            for user, (receipt, tensors) in zip(users, self._describe(users), strict=True)
            if not self._noted(user, receipt.error or receipt.note)
        }
        profiles = {user: under_prefix(errands.PROFILE, own) for user, own in described.items()}
        pairs = [(user, owner) for user in described for owner in self._neighbours(user)]
        tasks = [
            Task(
                Errand(user=owner),
                profiles[user],
                self._score_bytes(owner),
                partial(check_scores, self.roster.about(owner).train_rows),
            )
            for user, owner in pairs
        ]
        offers: dict[str, dict[str, Done]] = {user: {} for user in described}
        for (user, owner), done in zip(pairs, self.courier.send(errands.SCORE, tasks), strict=True):
            offers[user][owner] = done
        self.relay({user: self._choose(user, described[user], offers[user]) for user in described})

    def _describe(self, users: Sequence[str]) -> list[Done]:
        """Only a node knows a selector's size, so one user a node is asked until one has come."""
        enclosed = self.shared if getattr(self.settings, "usefulness", False) else None
        done: dict[str, Done] = {}
        while waiting := [user for user in users if user not in done]:
            if self.progress.profile_bytes is None:
                waiting = list({self.roster.host(user): user for user in waiting}.values())
            size = self.progress.profile_bytes or 0
            tasks = [
                Task(Errand(user=u), enclosed, size + self._score_bytes(u), check_selector)
                for u in waiting
            ]
            for user, one in zip(waiting, self.courier.send(errands.DESCRIBE, tasks), strict=True):
                done[user] = one
                if one.tensors:
                    self.progress.profile_bytes = packed_bytes(
                        under_prefix(errands.PROFILE, one.tensors)
                    )
        return [done[user] for user in users]

    def _score_bytes(self, user: str) -> int:
        about = self.roster.about(user)
        return SCORE_BYTES * max(about.train_rows, about.validation_rows) + TENSOR_BYTES

    def _noted(self, user: str, reason: str) -> bool:
        if reason:
            self.accounts[user].notes.append(f"trained alone: {reason}")
        return bool(reason)

    def _neighbours(self, user: str) -> list[str]:
        """Only training users offer rows: the others' come from validation and test pools."""
        wanted, everyone = self.settings.neighbours, self.roster.users[Role.TRAINING]
        if isinstance(wanted, int):
            seed = derive_seed(self.schedule.seed, "neighbours", user)
            drawn = sample_cohort(everyone, wanted + 1, seed, 0)
            left_out = user if user in drawn or len(drawn) <= wanted else drawn[seed % len(drawn)]
            return [other for other in drawn if other != left_out]
        if isinstance(wanted, list):
            self.settings.check_users(everyone)
            everyone = sorted(set(wanted))
        return [other for other in everyone if other != user]

    def _choose(self, user: str, own: Tensors, offers: dict[str, Done]) -> dict[str, list[int]]:
        settings, account = self.settings, self.accounts[user]
        offered = {owner: done.tensors["scores"] for owner, done in offers.items() if done.tensors}
        silent = Counter(r.error or r.note for r, tensors in offers.values() if not tensors)
        account.notes += [
            f"{count} neighbours offered nothing: {why}" for why, count in silent.items()
        ]
        if not offered:
            self._noted(user, "no neighbour offered a sample")
            return {}
        scores = torch.cat(list(offered.values()))
        likeness = scores[:, 0]
        if len(own[errands.OWN_SCORES]):
            account.auc = area_under_curve(own[errands.OWN_SCORES][:, 0], likeness)
        low, high = settings.band or (0, 1)
        eligible = (likeness > settings.threshold) & (likeness >= low) & (likeness <= high)
        if not eligible.any():
            self._noted(
                user,
                "no sample scored above the threshold" + " and in the band" * bool(settings.band),
            )
        generator = torch.Generator().manual_seed(derive_seed(self.schedule.seed, "pick", user))
        chosen = torch.zeros_like(eligible)
        chosen[pick(scores, eligible, settings.budget, settings.pick, generator)] = True
        by_owner = zip(offered, chosen.split([len(part) for part in offered.values()]), strict=True)
        return {owner: rows.nonzero()[:, 0].tolist() for owner, rows in by_owner}
