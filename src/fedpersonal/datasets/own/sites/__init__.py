"""How sites that keep their rows come to code them alike.

Each site sends what `summarize` gives, and the organizer answers with the codebook from `agree`.
With that file as `dataset.codebook`, a site's data loads as any other.
"""

from fedpersonal.datasets.own.sites.agreement import agree
from fedpersonal.datasets.own.sites.disclosure import summarize
from fedpersonal.datasets.own.sites.summary import SiteSummary, revealed

__all__ = ["SiteSummary", "agree", "revealed", "summarize"]
